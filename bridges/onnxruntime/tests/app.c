/* app PROVIDER MODEL: runs a model with the input "x", float32 [1, 4], and prints its output "relu". */
#include <onnxruntime_c_api.h>
#include <stdio.h>

static const OrtApi *ort;

static void check(OrtStatus *status) {
    if (status) fprintf(stderr, "%s\n", ort->GetErrorMessage(status)), exit(1);
}

int main(int argc, char **argv) {
    OrtEnv *env;
    OrtSessionOptions *options;
    OrtSession *session;
    const OrtEpDevice *const *devices;
    size_t count;
    ort = OrtGetApiBase()->GetApi(24);
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_FATAL, "app", &env));
    check(ort->RegisterExecutionProviderLibrary(env, "delegate", argv[1]));
    check(ort->GetEpDevices(env, &devices, &count));
    check(ort->CreateSessionOptions(&options));
    for (size_t i = 0; i < count; i++)
        if (!strcmp(ort->EpDevice_EpName(devices[i]), "DelegateExecutionProvider"))
            check(ort->SessionOptionsAppendExecutionProvider_V2(options, env, devices + i, 1, NULL, NULL, 0));
    check(ort->CreateSession(env, argv[2], options, &session));

    float x[] = {-1, 2, -3, 4}, *y;
    const int64_t shape[] = {1, 4};
    const char *names[] = {"x", "relu"};
    OrtMemoryInfo *memory;
    OrtValue *input, *output = NULL;
    check(ort->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &memory));
    check(ort->CreateTensorWithDataAsOrtValue(memory, x, sizeof x, shape, 2, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT,
                                              &input));
    check(ort->Run(session, NULL, names, (const OrtValue *const *)&input, 1, names + 1, 1, &output));
    check(ort->GetTensorMutableData(output, (void **)&y));
    printf("%g %g %g %g\n", y[0], y[1], y[2], y[3]);

    ort->ReleaseValue(output), ort->ReleaseValue(input), ort->ReleaseMemoryInfo(memory);
    ort->ReleaseSession(session), ort->ReleaseSessionOptions(options);
    check(ort->UnregisterExecutionProviderLibrary(env, "delegate"));
    ort->ReleaseEnv(env);
    return 0;
}
