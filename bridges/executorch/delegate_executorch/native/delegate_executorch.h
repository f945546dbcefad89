/* The ExecuTorch backend that runs the regions of DelegatePartitioner. See docs/executorch.md. */
#ifndef DELEGATE_EXECUTORCH_H
#define DELEGATE_EXECUTORCH_H

#include <delegate.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Registers the backend with ExecuTorch. Every region that is loaded from now on runs on `runtime`, to which you have
 * added the backends. This takes the runtime over: it is freed once a later call has replaced it, and its regions are
 * gone. Returns 0, or ExecuTorch's error code. */
DLG_EXPORT int delegate_executorch_register(dlg_runtime *runtime);

#ifdef __cplusplus
}
#endif
#endif
