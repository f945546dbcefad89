/* Runs plans that arrive on standard input, so that builds which Python cannot load can be tested.
 * Every buffer is an allocation of its own, of its exact size, for AddressSanitizer to guard. */
#include <sanitizer/asan_interface.h>
#include <stdio.h>
#include <stdlib.h>

#include "engine.h"

static void *receive(i64 bytes) {
    void *data = malloc((size_t)bytes);
    if (bytes && fread(data, (size_t)bytes, 1, stdin) != 1) exit(2);
    return data;
}

enum { THREADS = 2, GUARD_BYTES = 4096 }; /* after each thread's scratch */

int main(void) {
    const Isa *isas[MAX_ISAS];
    for (int i = 0, count = available_isas(isas); i < count; i++)
        printf("%s %d %d %d %d %s;", isas[i]->name, isas[i]->lanes, isas[i]->panel, isas[i]->tile_rows,
               isas[i]->code_tile_rows, isas[i]->codes);
    puts("");
    Pool *pool = pool_create(THREADS);
    struct {
        i64 isa, words, inputs, edges, buffers, scratch_bytes;
    } request;
    while (fflush(stdout) == 0 && fread(&request, sizeof request, 1, stdin) == 1) {
        i64 *words = receive(8 * request.words), *sizes = receive(8 * request.buffers);
        const i64 share = request.scratch_bytes + GUARD_BYTES;
        char **bases = calloc((size_t)request.buffers + 2, sizeof *bases);
        char *scratch = aligned_alloc(64, (size_t)(THREADS * share));
        for (int i = 1; i <= THREADS; i++) ASAN_POISON_MEMORY_REGION(scratch + i * share - GUARD_BYTES, GUARD_BYTES);
        for (i64 i = 0; i < request.buffers; i++) bases[2 + i] = receive(sizes[i]);
        Fault fault = {0};
        const Code code = {isas[request.isa], words, request.words, 2 + request.edges, share, bases + 2 + request.edges};
        engine_run(&code, bases, pool, (Worker){scratch, &fault}, NULL);
        fwrite((i64[]){fault.raised, fault.call, fault.index, fault.size}, 8, 4, stdout);
        for (i64 i = request.inputs; i < request.edges; i++) fwrite(bases[2 + i], 1, (size_t)sizes[i], stdout);
        for (i64 i = 0; i < request.buffers; i++) free(bases[2 + i]);
        free(words), free(sizes), free(bases), free(scratch);
    }
    pool_destroy(pool);
    return 0;
}
