// Each region's payload is a whole .dlg file, and runs as one session of the C runtime.
#include "delegate_executorch.h"
#include "operand.h"

#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/core/exec_aten/util/tensor_util.h>
#include <executorch/runtime/platform/log.h>
#include <executorch/runtime/platform/runtime.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <string>

namespace delegate_executorch {
namespace {

using namespace executorch::runtime;

constexpr char NAME[] = "DelegateSdkBackend"; // that of the Python class

// ExecuTorch's errors are bare codes, so the words go to its log, which cuts a message at 256 bytes.
void report([[maybe_unused]] const std::string &text) {
    constexpr size_t most = 220;
    for (size_t at = 0; at < text.size();) {
        const size_t space = text.size() - at > most ? text.rfind(' ', at + most) : text.size();
        const size_t end = space == std::string::npos || space <= at ? at + most : space;
        ET_LOG(Error, "delegate_sdk: %s", text.substr(at, end - at).c_str());
        at = end + (text[end] == ' ');
    }
}

Error fail(Error error, const std::string &text) {
    report(text);
    return error;
}

Error failure_of(int status) {
    switch (status) {
        case DLG_ERROR_INPUT: return fail(Error::InvalidArgument, dlg_error());
        case DLG_ERROR_FORMAT: return fail(Error::InvalidProgram, dlg_error());
        case DLG_ERROR_BACKEND: return fail(Error::DelegateInvalidCompatibility, dlg_error());
        case DLG_ERROR_MEMORY: return fail(Error::MemoryAllocationFailed, dlg_error());
        default: return fail(Error::InvalidState, dlg_error());
    }
}

class Region {
   public:
    ~Region() {
        dlg_session_free(session_);
        dlg_model_free(model_);
        std::free(aligned_);
    }

    Error open(dlg_runtime *runtime, FreeableBuffer &payload, uint64_t seed) {
        const void *data = payload.data();
        const size_t bytes = payload.size();
        if (reinterpret_cast<uintptr_t>(data) % DLG_ALIGNMENT) {
            if (posix_memalign(&aligned_, DLG_ALIGNMENT, bytes))
                return fail(Error::MemoryAllocationFailed, "there is no memory for an aligned copy of a region");
            data = std::memcpy(aligned_, data, bytes);
            payload.Free();
        }
        int status;
        if ((status = dlg_model_open_memory(runtime, data, bytes, &model_)) ||
            (status = dlg_model_signature(model_, nullptr, &signature_)) ||
            (status = dlg_session_create(model_, &session_)) || (status = dlg_session_seed(session_, seed)))
            return failure_of(status);
        operands_.resize(signature_->input_count + signature_->output_count);
        tensors_.resize(operands_.size());
        outputs_vary_ = std::any_of(signature_->outputs, signature_->outputs + signature_->output_count, varies);
        return Error::Ok;
    }

    // The arguments are the inputs, and then the outputs.
    Error run(Span<EValue *> arguments) {
        const size_t inputs = signature_->input_count, count = operands_.size();
        if (arguments.size() != count)
            return fail(Error::InvalidProgram, "a region has " + std::to_string(count) + " inputs and outputs, but " +
                                                   "the .pte file gives it " + std::to_string(arguments.size()));
        for (size_t at = 0; at < count; at++)
            if (!arguments[at]->isTensor() && !(at < inputs && arguments[at]->isInt()))
                return fail(Error::InvalidType, "argument " + std::to_string(at) + " of a region is not a tensor");
        for (size_t at = 0; at < inputs; at++) {
            EValue &given = *arguments[at];
            tensors_[at] = given.isInt() ? operands_[at].view(given.toInt()) : operands_[at].view(given.toTensor());
            if (given.isTensor()) operands_[at].read();
        }
        if (outputs_vary_)
            if (const Error error = resize(arguments.data() + inputs); error != Error::Ok) return error;
        for (size_t at = inputs; at < count; at++) tensors_[at] = operands_[at].view(arguments[at]->toTensor());
        const dlg_tensor *tensors = tensors_.data();
        if (const int status = dlg_run_into(session_, nullptr, tensors, inputs, tensors + inputs, count - inputs))
            return failure_of(status);
        for (size_t at = inputs; at < count; at++) operands_[at].write();
        if (const char *warning = dlg_session_warning(session_); warning && warning_ != warning)
            report(warning_ = warning);
        return Error::Ok;
    }

   private:
    static bool varies(const dlg_tensor &tensor) {
        return std::find(tensor.shape, tensor.shape + tensor.ndim, -1) != tensor.shape + tensor.ndim;
    }

    Error resize(EValue **outputs) {
        const dlg_tensor *planned;
        size_t count;
        const int status = dlg_prepare(session_, nullptr, tensors_.data(), signature_->input_count, &planned, &count);
        if (status) return failure_of(status);
        for (size_t at = 0; at < count; at++) {
            const int64_t *shape = planned[at].shape, *end = shape + planned[at].ndim;
            sizes_.assign(shape, end);
            const ArrayRef<executorch::aten::SizesType> sizes(sizes_.data(), sizes_.size());
            const bool fits = !varies(planned[at]) && std::equal(shape, end, sizes_.begin());
            if (!fits || resize_tensor(outputs[at]->toTensor(), sizes) != Error::Ok)
                return fail(Error::InvalidArgument, std::string("the output ") + signature_->output_names[at] +
                                                        " of a region does not fit the memory that ExecuTorch planned; "
                                                        "export with a larger max for each Dim");
        }
        return Error::Ok;
    }

    void *aligned_ = nullptr;
    dlg_model *model_ = nullptr;
    dlg_session *session_ = nullptr;
    const dlg_signature *signature_ = nullptr;
    bool outputs_vary_ = false;
    std::string warning_; // the last one that was logged
    // Kept between calls, which then allocate nothing.
    std::vector<Operand> operands_;
    std::vector<dlg_tensor> tensors_;
    std::vector<executorch::aten::SizesType> sizes_;
};

class SdkBackend final : public BackendInterface {
   public:
    Error use(dlg_runtime *runtime) {
        const std::lock_guard lock(mutex_);
        if (runtime != runtime_) dlg_runtime_free(runtime_);
        runtime_ = runtime;
        return get_backend_class(NAME) == this ? Error::Ok : register_backend(entry);
    }

    const Backend entry{NAME, this};

    bool is_available() const override { return true; }

    Result<DelegateHandle *> init(BackendInitContext &, FreeableBuffer *payload, ArrayRef<CompileSpec>) const override {
        const std::lock_guard lock(mutex_);
        auto region = std::make_unique<Region>();
        if (const Error error = region->open(runtime_, *payload, opened_++); error != Error::Ok) return error;
        return region.release();
    }

    Error execute(BackendExecutionContext &, DelegateHandle *handle, Span<EValue *> arguments) const override {
        return static_cast<Region *>(handle)->run(arguments);
    }

    void destroy(DelegateHandle *handle) const override { delete static_cast<Region *>(handle); }

   private:
    mutable std::mutex mutex_;
    mutable uint64_t opened_ = 0; // seeds each region, or all would draw the same random numbers
    dlg_runtime *runtime_ = nullptr;
};

SdkBackend &backend() {
    static auto *only = new SdkBackend; // never freed, as a method may outlive static objects
    return *only;
}

} // namespace
} // namespace delegate_executorch

int delegate_executorch_register(dlg_runtime *runtime) {
    executorch::runtime::runtime_init();
    return static_cast<int>(delegate_executorch::backend().use(runtime));
}

// The argument of register_backend, for registration.py.
extern "C" DLG_EXPORT const void *delegate_executorch_entry() { return &delegate_executorch::backend().entry; }
