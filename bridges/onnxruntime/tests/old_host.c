/* Stands in for ONNX Runtime 1.23, and prints what the provider that it is linked to says to it. */
#include <onnxruntime_c_api.h>
#include <stdio.h>

OrtStatus *CreateEpFactories(const char *, const OrtApiBase *, const OrtLogger *, OrtEpFactory **, size_t, size_t *);

static OrtStatus *create_status(OrtErrorCode code, const char *message) { return (OrtStatus *)strdup(message); }
static const OrtApi api = {.CreateStatus = create_status};
static const OrtApi *get_api(uint32_t version) { return version <= 23 ? &api : NULL; }
static const char *get_version(void) { return "1.23.0"; }

int main(void) {
    OrtEpFactory *factory;
    size_t count = 1;
    char *message = (char *)CreateEpFactories("old", &(OrtApiBase){get_api, get_version}, NULL, &factory, 1, &count);
    printf("%zu factories: %s\n", count, message);
    free(message);
    return 0;
}
