// app BACKEND_LIBRARY MODEL.pte ROWS: prints the model's result for a [ROWS, 8] tensor of 0, 0.125, 0.25 and so on.
#include <delegate_executorch.h>
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

using executorch::extension::Module;

int main(int, char **argv) {
    dlg_runtime *runtime = nullptr;
    if (dlg_runtime_create(nullptr, &runtime) || dlg_runtime_load_backend(runtime, argv[1])) {
        std::fprintf(stderr, "%s\n", dlg_error());
        return 1;
    }
    if (delegate_executorch_register(runtime)) return 1;

    const int rows = std::atoi(argv[3]);
    std::vector<float> x(rows * 8);
    for (size_t at = 0; at < x.size(); at++) x[at] = at / 8.0f;
    for (const auto mode : {Module::LoadMode::File, Module::LoadMode::Mmap}) {
        Module module(argv[2], mode);
        const auto results = module.forward(executorch::extension::from_blob(x.data(), {rows, 8}));
        if (!results.ok()) return 1;
        const auto y = results->at(0).toTensor();
        for (ssize_t at = 0; at < y.numel(); at++) std::printf("%.9g ", y.const_data_ptr<float>()[at]);
    }
}
