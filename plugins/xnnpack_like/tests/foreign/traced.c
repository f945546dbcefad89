/* For delegate-run, in place of the backend's entry: the same table, but each kernel that runs prints its name. */
#include <stdio.h>

#undef dlg_backend_entry
#include "delegate_backend.h"

static const dlg_backend *plain;

static void print_kernel(const dlg_call *call, const char *node, const char *op, const char *kernel) {
    printf("kernel %s\n", kernel);
}

static int run(void *executable, const dlg_call *call) {
    dlg_call marked = *call;
    marked.mark = print_kernel;
    return plain->run(executable, &marked);
}

const dlg_backend *traced_entry(uint32_t abi_major, uint32_t abi_minor) {
    static dlg_backend table;
    table = *(plain = dlg_backend_entry(abi_major, abi_minor));
    table.run = run;
    return &table;
}
