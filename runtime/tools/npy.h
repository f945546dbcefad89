/* NumPy's .npy files, as dense tensors. Each function returns NULL, or else what is wrong. */
#pragma once
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "delegate.h"

enum { NPY_MAX_RANK = 64, NPY_MAX_HEADER = 1 << 16 };
static const char NPY_MAGIC[] = "\x93NUMPY", NPY_KINDS[] = "iuf.Vcb"; /* by type code; numpy saves bfloat16 as V2 */

static size_t npy_bytes(const dlg_tensor *tensor) {
    size_t bytes = tensor->dtype.bits / 8;
    for (int axis = 0; axis < tensor->ndim; axis++) bytes *= (size_t)tensor->shape[axis];
    return bytes;
}

static const char *npy_value(const char *header, const char *key) {
    const char *at = strstr(header, key);
    at = at ? strchr(at, ':') : NULL;
    return at ? at + 1 + strspn(at + 1, " ") : "";
}

static const char *npy_parse(const char *header, dlg_tensor *tensor) {
    const char *shape = npy_value(header, "'shape'");
    char order, kind, *end;
    unsigned item;
    if (sscanf(npy_value(header, "'descr'"), "'%c%c%2u'", &order, &kind, &item) != 3 || kind == '.' ||
        !strchr(NPY_KINDS, kind) || !item || item > (kind == 'c' ? 16 : 8) || (kind == 'V' && item != 2))
        return "its dtype is not a bool or a number; convert it";
    if (order == '>' && item > 1) return "it is big-endian; save it with astype(dtype.newbyteorder('<'))";
    tensor->dtype = (dlg_dtype){(uint8_t)(strchr(NPY_KINDS, kind) - NPY_KINDS), (uint8_t)(8 * item), 1};
    if (*shape++ != '(') return "its header is damaged; save it again";
    double bytes = item;
    for (; *(shape += strspn(shape, ", L")) != ')'; shape = end) {
        const long long size = strtoll(shape, &end, 10);
        if (end == shape || size < 0 || tensor->ndim == NPY_MAX_RANK ||
            (bytes *= (double)(size + !size)) > (double)(SIZE_MAX / 4))
            return "its shape is damaged; save it again";
        tensor->shape[tensor->ndim++] = size;
    }
    return NULL;
}

/* The first axis varies fastest in such a file. */
static void npy_from_fortran_order(const dlg_tensor *tensor, const char *from, char *to) {
    const size_t item = tensor->dtype.bits / 8, count = npy_bytes(tensor) / item;
    for (size_t i = 0; i < count; i++) {
        size_t place = 0, rest = i;
        for (int axis = 0; axis < tensor->ndim; rest /= (size_t)tensor->shape[axis++])
            place = place * (size_t)tensor->shape[axis] + rest % (size_t)tensor->shape[axis];
        memcpy(to + place * item, from + i * item, item);
    }
}

static const char *npy_read_open(FILE *file, dlg_tensor *tensor) {
    static char header[NPY_MAX_HEADER + 1];
    unsigned char start[12] = {0};
    if (fread(start, 10, 1, file) != 1 || memcmp(start, NPY_MAGIC, 6))
        return "it is not a .npy file; save each input with numpy.save";
    if (start[6] > 1 && fread(start + 10, 2, 1, file) != 1) return "it is cut off; save it again";
    const size_t length = start[8] | (size_t)start[9] << 8 | (size_t)start[10] << 16 | (size_t)start[11] << 24;
    if (length > NPY_MAX_HEADER || fread(header, 1, length, file) != length)
        return "its header is damaged; save it again";
    header[length] = 0;
    const char *problem = npy_parse(header, tensor);
    if (problem) return problem;
    const size_t bytes = npy_bytes(tensor);
    if (!(tensor->data = malloc(bytes + !bytes))) return "there is no memory for it";
    if (fread(tensor->data, 1, bytes, file) != bytes) return "it is cut off; save it again";
    if (*npy_value(header, "'fortran_order'") != 'T') return NULL;
    char *ordered = malloc(bytes + !bytes);
    if (!ordered) return "there is no memory for it";
    npy_from_fortran_order(tensor, tensor->data, ordered);
    free(tensor->data), tensor->data = ordered;
    return NULL;
}

/* The caller frees the tensor's data and shape, after a failure too. */
static const char *npy_read(const char *path, dlg_tensor *tensor) {
    *tensor = (dlg_tensor){.device = {DLG_CPU, 0}, .shape = calloc(NPY_MAX_RANK, sizeof(int64_t))};
    FILE *file = tensor->shape ? fopen(path, "rb") : NULL;
    if (!file) return strerror(errno);
    const char *problem = npy_read_open(file, tensor);
    fclose(file);
    return problem;
}

static const char *npy_write(const char *path, const dlg_tensor *tensor) {
    char header[128 + 24 * NPY_MAX_RANK];
    int length = sprintf(header, "{'descr': '<%c%d', 'fortran_order': False, 'shape': (", NPY_KINDS[tensor->dtype.code],
                         tensor->dtype.bits / 8);
    for (int axis = 0; axis < tensor->ndim; axis++)
        length += sprintf(header + length, "%lld,", (long long)tensor->shape[axis]);
    length += sprintf(header + length, ")}%*s\n", 63 - (length + 12) % 64, "");
    FILE *file = fopen(path, "wb");
    if (!file) return strerror(errno);
    fprintf(file, "%s%c%c%c%c%s", NPY_MAGIC, 1, 0, length & 255, length >> 8, header);
    fwrite(tensor->data, 1, npy_bytes(tensor), file);
    const int failed = ferror(file);
    return fclose(file) || failed ? strerror(errno) : NULL;
}
