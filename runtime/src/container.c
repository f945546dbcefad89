/* The outside of a file: its header, sizes and checksums. */
#include "model.h"

enum { HEADER_BYTES = 64 };
static const char MAGIC[] = "\x89"
                            "DLG\r\n\x1a\n";

/* What other files hold at some offset, and what to say of them. */
static const struct {
    size_t at;
    const char *bytes, *problem;
} STRANGERS[] = {
    {0,
     "\x89"
     "DLG",
     "is damaged, perhaps by a copy in text mode; copy it again as binary"},
    {0, "version https://git-lfs", "is a Git LFS pointer, not the model; fetch the model with `git lfs pull`"},
    {0, "PK\3\4", "is a zip archive such as a .pt2, not a .dlg file; lower a .pt2 first with `delegate lower`"},
    {4, "ET1", "is an ExecuTorch .pte, not a .dlg file; lower the PyTorch model with `delegate lower`"},
};

static int refuse(const char *problem) { return dlg_fail(DLG_ERROR_FORMAT, "%s", problem); }
static int damaged(const char *problem) {
    return dlg_fail(DLG_ERROR_FORMAT, "is damaged: %s; copy or lower it again", problem);
}

static int refuse_stranger(const uint8_t *file, size_t bytes) {
    if (!bytes) return refuse("is empty; copy or lower it again");
    if (!memcmp(file, MAGIC, bytes < 8 ? bytes : 8))
        return refuse("is cut off inside its header; copy or lower it again");
    for (size_t i = 0; i < sizeof STRANGERS / sizeof *STRANGERS; i++) {
        const size_t length = strlen(STRANGERS[i].bytes);
        if (bytes >= STRANGERS[i].at + length && !memcmp(file + STRANGERS[i].at, STRANGERS[i].bytes, length))
            return refuse(STRANGERS[i].problem);
    }
    return refuse("is not a .dlg file; make one with `delegate lower` or Program.save");
}

/* A message from here on reads as the end of a sentence about the file. */
int dlg_open_container(dlg_model *model) {
    const uint8_t *file = model->file;
    if (model->file_bytes < HEADER_BYTES || memcmp(file, MAGIC, 8)) return refuse_stranger(file, model->file_bytes);
    dlg_buffer header = {file, HEADER_BYTES, 0};
    const uint64_t version = dlg_read(&header, 8, 4), rest = model->file_bytes - HEADER_BYTES;
    const uint64_t program_bytes = dlg_read(&header, 16, 8), data_bytes = dlg_read(&header, 24, 8);
    if (dlg_checksum(file, 56) != dlg_read(&header, 56, 8) || !version) return damaged("its header fails its checksum");
    if (version > FORMAT_VERSION)
        return dlg_fail(DLG_ERROR_FORMAT,
                        "is too new: it has format %llu, and this runtime reads %d; upgrade the runtime",
                        (unsigned long long)version, FORMAT_VERSION);
    if (version < FORMAT_VERSION)
        return refuse("has format 1, which runs only under Python; rewrite it with `delegate upgrade`");
    if ((program_bytes | data_bytes) % DLG_ALIGNMENT) return damaged("its weights are not aligned");
    if (program_bytes > rest || data_bytes != rest - program_bytes)
        return dlg_fail(DLG_ERROR_FORMAT, "is %s: it has %llu bytes, and needs %llu; copy or lower it again",
                        program_bytes > rest || data_bytes > rest - program_bytes ? "cut off" : "damaged",
                        (unsigned long long)model->file_bytes,
                        (unsigned long long)(HEADER_BYTES + program_bytes + data_bytes));
    model->program = (dlg_buffer){file + HEADER_BYTES, (size_t)program_bytes, 0};
    model->data = file + HEADER_BYTES + program_bytes, model->data_bytes = (size_t)data_bytes;
    if (dlg_checksum(model->program.data, model->program.bytes) != dlg_read(&header, 32, 8))
        return damaged("its program fails its checksum");
    if (!model->runtime->options.skip_weight_check &&
        dlg_checksum(model->data, model->data_bytes) != dlg_read(&header, 40, 8))
        return damaged("its weights fail their checksum");
    return DLG_OK;
}

int dlg_malformed(const char *problem) {
    return dlg_fail(DLG_ERROR_FORMAT, "is malformed (%s); lower the model again", problem);
}

int dlg_check_limit(uint64_t found, uint64_t limit, const char *option, const char *what) {
    if (found <= limit) return DLG_OK;
    return dlg_fail(DLG_ERROR_FORMAT,
                    "is past a limit: %s: %llu, over the limit of %llu; if you trust the file, raise dlg_options.%s",
                    what, (unsigned long long)found, (unsigned long long)limit, option);
}
