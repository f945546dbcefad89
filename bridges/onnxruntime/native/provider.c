/* The plugin's entry points, its factory, and the provider that each session gets. */
#include "provider.h"

#include <iconv.h>
#include <stdarg.h>
#include <stdio.h>

const OrtApi *ort;

enum { MESSAGE_BYTES = 2048 };

/* A message may quote a damaged file, or cut a name short. Python loses one that is not UTF-8. */
static void mend_text(char *message) {
    char copy[MESSAGE_BYTES], *to = copy;
    size_t left = strlen(message), room = sizeof copy;
    const iconv_t check = iconv_open("UTF-8", "UTF-8");
    if (check == (iconv_t)-1) return;
    while (iconv(check, &message, &left, &to, &room) == (size_t)-1) *message = '?';
    iconv_close(check);
}

OrtStatus *fail(OrtErrorCode code, const char *format, ...) {
    char message[MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    mend_text(message);
    return ort->CreateStatus(code, message);
}

OrtStatus *no_memory(void) { return fail(ORT_FAIL, PROVIDER_NAME " is out of memory; free some"); }

/* Never ORT_EP_FAIL, which Python would answer by trying again without this provider. */
OrtStatus *checked(int status) {
    return status ? fail(status == DLG_ERROR_INPUT ? ORT_INVALID_ARGUMENT : ORT_FAIL, "%s", dlg_error()) : NULL;
}

static const char *ORT_API_CALL provider_name(const OrtEp *ep) { return PROVIDER_NAME; }

static OrtStatus *claim(const OrtGraph *graph, const OrtNode **nodes, size_t count, OrtEpGraphSupportInfo *support) {
    TRY(ort->Graph_GetNodes(graph, nodes, count));
    for (size_t i = 0; i < count; i++) {
        int ours;
        TRY(is_ours(nodes[i], &ours));
        if (ours) TRY(ort->GetEpApi()->EpGraphSupportInfo_AddNodesToFuse(support, nodes + i, 1, NULL));
    }
    return NULL;
}

static OrtStatus *ORT_API_CALL get_capability(OrtEp *ep, const OrtGraph *graph, OrtEpGraphSupportInfo *support) {
    size_t count;
    const OrtNode **nodes;
    TRY(ort->Graph_GetNumNodes(graph, &count));
    ALLOCATE(nodes, count);
    OrtStatus *status = claim(graph, nodes, count, support);
    free(nodes);
    return status;
}

static OrtStatus *ORT_API_CALL create_state(OrtNodeComputeInfo *info, OrtNodeComputeContext *context, void **state) {
    *state = info;
    return NULL;
}

static void ORT_API_CALL release_state(OrtNodeComputeInfo *info, void *state) {}

static void ORT_API_CALL release_nodes(OrtEp *ep, OrtNodeComputeInfo **infos, size_t count) {
    for (size_t i = 0; i < count; i++) free_node((Node *)infos[i]), infos[i] = NULL;
}

static OrtStatus *compile_one(Provider *provider, const OrtGraph *graph, const OrtNode *fused,
                              OrtNodeComputeInfo **info) {
    Node *node;
    if (provider->fault) return fail(ort->GetErrorCode(provider->fault), "%s", ort->GetErrorMessage(provider->fault));
    ALLOCATE(node, 1);
    *node = (Node){.info = {API_VERSION, create_state, compute, release_state},
                   .provider = provider,
                   .lock = PTHREAD_MUTEX_INITIALIZER};
    *info = &node->info;
    return open_node(node, graph, fused);
}

static OrtStatus *ORT_API_CALL compile(OrtEp *ep, const OrtGraph **graphs, const OrtNode **fused, size_t count,
                                       OrtNodeComputeInfo **infos, OrtNode **context_nodes) {
    for (size_t i = 0; i < count; i++) {
        infos[i] = NULL;
        OrtStatus *status = compile_one((Provider *)ep, graphs[i], fused[i], infos + i);
        if (status) return release_nodes(ep, infos, i + 1), status;
    }
    return NULL;
}

/* Other keys are for the session's other providers. */
static OrtStatus *ORT_API_CALL set_dynamic_options(OrtEp *ep, const char *const *keys, const char *const *values,
                                                   size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (strncmp(keys[i], "delegate.", strlen("delegate."))) continue;
        if (strcmp(keys[i], "delegate.reset") || strcmp(values[i], "1"))
            return fail(ORT_INVALID_ARGUMENT, "%s=%s is unknown; the one dynamic option is delegate.reset=1", keys[i],
                        values[i]);
        ((Provider *)ep)->resets++;
    }
    return NULL;
}

static OrtStatus *ORT_API_CALL takes_concurrent_runs(OrtEp *ep, bool *answer) {
    *answer = true;
    return NULL;
}

static void ORT_API_CALL release_provider(OrtEpFactory *factory, OrtEp *ep) {
    Provider *provider = (Provider *)ep;
    dlg_runtime_free(provider->runtime);
    ort->ReleaseStatus(provider->fault);
    free(provider->model_path);
    free(provider);
}

static OrtStatus *ORT_API_CALL create_provider(OrtEpFactory *factory, const OrtHardwareDevice *const *devices,
                                               const OrtKeyValuePairs *const *metadata, size_t device_count,
                                               const OrtSessionOptions *options, const OrtLogger *logger, OrtEp **ep) {
    Provider *provider;
    *ep = NULL;
    ALLOCATE(provider, 1);
    provider->ep = (OrtEp){.ort_version_supported = API_VERSION,
                           .GetName = provider_name,
                           .GetCapability = get_capability,
                           .Compile = compile,
                           .ReleaseNodeComputeInfos = release_nodes,
                           .SetDynamicOptions = set_dynamic_options,
                           .IsConcurrentRunSupported = takes_concurrent_runs};
    provider->logger = logger;
    /* `compile` reports it. After an error here, Python would try without this provider, and hide the cause. */
    provider->fault = apply_options(provider, options);
    *ep = &provider->ep;
    return NULL;
}

/* Whatever hardware a backend drives, its inputs and outputs are in the CPU's memory. */
static OrtStatus *ORT_API_CALL pair_with_cpu(OrtEpFactory *factory, const OrtHardwareDevice *const *devices,
                                             size_t count, OrtEpDevice **paired, size_t room, size_t *paired_count) {
    *paired_count = 0;
    for (size_t i = 0; i < count && room && !*paired_count; i++) {
        if (ort->HardwareDevice_Type(devices[i]) != OrtHardwareDeviceType_CPU) continue;
        TRY(ort->GetEpApi()->CreateEpDevice(factory, devices[i], NULL, NULL, paired));
        *paired_count = 1;
    }
    return NULL;
}

/* ONNX Runtime calls these without testing for NULL. */
static const char *ORT_API_CALL name(const OrtEpFactory *factory) { return PROVIDER_NAME; }
static const char *ORT_API_CALL vendor(const OrtEpFactory *factory) { return "delegate_sdk"; }
static uint32_t ORT_API_CALL vendor_id(const OrtEpFactory *factory) { return 0; }
static const char *ORT_API_CALL version(const OrtEpFactory *factory) { return "0.2.0"; }
static bool ORT_API_CALL has_streams(const OrtEpFactory *factory) { return false; }
static void ORT_API_CALL release_allocator(OrtEpFactory *factory, OrtAllocator *allocator) {}

static OrtStatus *ORT_API_CALL no_allocator(OrtEpFactory *factory, const OrtMemoryInfo *memory,
                                            const OrtKeyValuePairs *options, OrtAllocator **allocator) {
    *allocator = NULL;
    return NULL;
}

static OrtStatus *ORT_API_CALL no_transfer(OrtEpFactory *factory, OrtDataTransferImpl **transfer) {
    *transfer = NULL;
    return NULL;
}

static OrtStatus *ORT_API_CALL no_stream(OrtEpFactory *factory, const OrtMemoryDevice *device,
                                         const OrtKeyValuePairs *options, OrtSyncStreamImpl **stream) {
    *stream = NULL;
    return NULL;
}

static OrtEpFactory the_factory = {.ort_version_supported = API_VERSION,
                                   .GetName = name,
                                   .GetVendor = vendor,
                                   .GetVendorId = vendor_id,
                                   .GetVersion = version,
                                   .GetSupportedDevices = pair_with_cpu,
                                   .CreateEp = create_provider,
                                   .ReleaseEp = release_provider,
                                   .CreateAllocator = no_allocator,
                                   .ReleaseAllocator = release_allocator,
                                   .CreateDataTransfer = no_transfer,
                                   .IsStreamAware = has_streams,
                                   .CreateSyncStreamForDevice = no_stream};

DLG_EXPORT OrtStatus *CreateEpFactories(const char *registered_name, const OrtApiBase *host, const OrtLogger *logger,
                                        OrtEpFactory **factories, size_t room, size_t *count) {
    const OrtApi *api = host->GetApi(API_VERSION);
    *count = 0;
    ort = api ? api : host->GetApi(1); /* the first version is enough to word an error */
    if (!api)
        return fail(ORT_FAIL, PROVIDER_NAME " needs ONNX Runtime 1.%d or later, and this is %s; upgrade it",
                    API_VERSION, host->GetVersionString());
    if (room) factories[(*count)++] = &the_factory;
    return NULL;
}

DLG_EXPORT OrtStatus *ReleaseEpFactory(OrtEpFactory *factory) { return NULL; }
