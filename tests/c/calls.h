/* What the test programs share: an allocator that counts and can fail, and calls with made-up inputs. */
#pragma once
#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "delegate.h"

#define EXPECT(condition)                                                                                        \
    do {                                                                                                         \
        if (!(condition)) fprintf(stderr, "line %d: not %s (%s)\n", __LINE__, #condition, dlg_error()), abort(); \
    } while (0)

enum { MOST_BYTES = 256 << 20 };
static atomic_long allocations, live, failing_at = -1;

static void *counted_allocate(void *context, size_t bytes) {
    void *memory;
    if (allocations++ == failing_at || bytes > MOST_BYTES || posix_memalign(&memory, DLG_ALIGNMENT, bytes)) return NULL;
    return live++, memory;
}

static void counted_release(void *context, void *memory) { live--, free(memory); }

static dlg_options counting(int threads) {
    return (dlg_options){
        .size = sizeof(dlg_options), .threads = threads, .allocate = counted_allocate, .release = counted_release};
}

/* 0 if there are more than a million. */
static size_t bytes_of(const dlg_tensor *tensor) {
    double bytes = tensor->dtype.bits / 8;
    for (int axis = 0; axis < tensor->ndim && bytes < 1e30; axis++) bytes *= (double)tensor->shape[axis];
    return bytes < 1 << 20 ? (size_t)bytes : 0;
}

/* Every size that varies is `size`. Integers are small, so that most are good indices. */
static dlg_tensor made_up(dlg_tensor type, int64_t size) {
    int64_t *shape = malloc(sizeof *shape * (size_t)type.ndim + 1);
    for (int axis = 0; axis < type.ndim; axis++) shape[axis] = type.shape[axis] < 0 ? size : type.shape[axis];
    type.shape = shape;
    const size_t bytes = bytes_of(&type), item = type.dtype.bits / 8;
    type.data = bytes ? calloc(bytes, 1) : NULL;
    for (uint32_t i = 0, noise = 1; i < bytes / item; i++) {
        noise = noise * 1664525 + 1013904223;
        if (type.dtype.code == DLG_FLOAT && item == 4) ((float *)type.data)[i] = (float)(noise >> 16) / 16384 - 2;
        else ((uint8_t *)type.data)[i * item] = (uint8_t)(noise >> (type.dtype.code == DLG_BOOL || item > 1 ? 31 : 24));
    }
    return type;
}

/* Calls one method, and mixes every byte of its results into `digest`. */
static int call_method(dlg_session *session, const dlg_signature *method, int64_t size, uint64_t *digest) {
    dlg_tensor *inputs = malloc(sizeof *inputs * method->input_count + 1);
    const dlg_tensor *outputs;
    size_t count;
    for (size_t i = 0; i < method->input_count; i++) inputs[i] = made_up(method->inputs[i], size);
    const int status = dlg_run(session, method->name, inputs, method->input_count, &outputs, &count);
    for (size_t i = 0; i < count; i++)
        for (size_t at = 0, bytes = bytes_of(outputs + i); at < bytes; at++)
            *digest = *digest * 31 + ((const uint8_t *)outputs[i].data)[at];
    for (size_t i = 0; i < method->input_count; i++) free(inputs[i].data), free(inputs[i].shape);
    free(inputs);
    return status;
}

/* Stops at the first that fails. */
static int call_all(const dlg_model *model, dlg_session *session, int64_t size, uint64_t *digest) {
    const dlg_signature *method;
    int status = DLG_OK;
    for (size_t i = 0; !status && dlg_model_method_name(model, i); i++) {
        EXPECT(!dlg_model_signature(model, dlg_model_method_name(model, i), &method));
        status = call_method(session, method, size, digest);
    }
    return status;
}
