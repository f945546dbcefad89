/* libFuzzer on the reader and the linked backend. Sizes and checksums are made true, so that damage reaches the checks
 * behind them, and what loads is run. Bytes 12 to 15 of the header, which mean nothing, choose how. */
#include "calls.h"

uint64_t dlg_checksum(const uint8_t *data, size_t bytes);
size_t LLVMFuzzerMutate(uint8_t *data, size_t bytes, size_t most);

enum { HEADER = 64, REFUSED = 0, LOADED, RAN };
static long stages[3];

static uint64_t word_at(const uint8_t *data, size_t at, size_t width) {
    uint64_t word = 0;
    return memcpy(&word, data + at, width), word;
}

static size_t program_bytes(const uint8_t *file, size_t bytes) {
    const uint64_t claimed = word_at(file, 16, 8) / HEADER * HEADER;
    return claimed < bytes - HEADER ? claimed : bytes - HEADER;
}

static void seal(uint8_t *file, size_t bytes) {
    const size_t program = program_bytes(file, bytes), rest = bytes - HEADER - program;
    const uint64_t fields[] = {program, rest, dlg_checksum(file + HEADER, program),
                               dlg_checksum(file + HEADER + program, rest)};
    memcpy(file + 16, fields, sizeof fields);
    const uint64_t own = dlg_checksum(file, 56);
    memcpy(file + 56, &own, 8);
}

static int attempt(const uint8_t *file, size_t bytes, const uint8_t how[4]) {
    static const char *const ISAS[] = {"portable", "avx2", "avx512bw", "avx512", "avxvnni", "zen"};
    static const int64_t SIZES[] = {3, 1, 0, 2, 5, 8, 17, 4};
    dlg_options options = counting(1 + how[1] % 8 / 7);
    dlg_runtime *runtime;
    dlg_model *model = NULL;
    dlg_session *session = NULL;
    int stage = REFUSED;
    setenv("DELEGATE_XNNPACK_ISA", ISAS[how[0] % (sizeof ISAS / sizeof *ISAS)], 1);
    options.max_arena_bytes = 1 << 20, options.max_iterations = 100;
    EXPECT(!dlg_runtime_create(&options, &runtime) && !dlg_runtime_add_backend(runtime, dlg_backend_entry));
    if (!dlg_model_open_memory(runtime, file, bytes, &model) && !dlg_session_create(model, &session)) {
        stage = LOADED;
        for (int i = 2; i < 4 - (how[2] == how[3]); i++)
            if (!call_all(model, session, SIZES[how[i] % 8], &(uint64_t){0})) stage = RAN;
    }
    EXPECT(stage == RAN || *dlg_error());
    dlg_session_free(session), dlg_model_free(model), dlg_runtime_free(runtime);
    EXPECT(live == 0);
    return stage;
}

static void report(void) { printf("refused %ld, loaded %ld, ran %ld\n", stages[REFUSED], stages[LOADED], stages[RAN]); }
int LLVMFuzzerInitialize(int *count, char ***words) { return atexit(report); }

int LLVMFuzzerTestOneInput(const uint8_t *given, size_t bytes) {
    uint8_t *file, how[4] = {0};
    if (bytes >= HEADER) bytes -= bytes % HEADER, memcpy(how, given + 12, 4);
    EXPECT(!posix_memalign((void **)&file, DLG_ALIGNMENT, bytes));
    memcpy(file, given, bytes);
    if (bytes >= HEADER) seal(file, bytes);
    stages[attempt(file, bytes, how)]++;
    free(file);
    return 0;
}

/* Moving bytes would break every offset and stop at the first check, so most changes are to a number, in place. */
size_t LLVMFuzzerCustomMutator(uint8_t *file, size_t bytes, size_t most, unsigned seed) {
    static const int64_t EDGES[] = {0,          1,
                                    2,          3,
                                    4,          7,
                                    8,          9,
                                    16,         17,
                                    64,         65,
                                    255,        256,
                                    1 << 16,    INT32_MAX,
                                    1ll << 31,  1ll << 32,
                                    1ll << 39,  1ll << 62,
                                    INT64_MIN,  -1,
                                    -2,         0x7fc00000,
                                    0x7f800000, 0x7ff8000000000000};
#define PICK(count) ((size_t)rand_r(&seed) % (count))
    const size_t program = bytes >= 2 * HEADER ? program_bytes(file, bytes) : 0;
    if (!program || !PICK(16)) return LLVMFuzzerMutate(file, bytes, most);
    if (!PICK(3)) file[12 + PICK(4)] = (uint8_t)PICK(256);
    uint8_t *start = file + HEADER, *payload = memmem(start, program, "XNNO", 4);
    if (payload && PICK(4)) start = payload - 4;
    const size_t room = (size_t)(file + HEADER + program - start) / 8 * 8;
    for (size_t changes = 1 + PICK(5) / 3 + PICK(9) / 8; room && changes; changes--) {
        const size_t width = (size_t)1 << PICK(4), at = PICK(room / width) * width;
        const uint64_t old = word_at(start, at, width);
        const uint64_t choices[] = {old + 1,
                                    old - 1,
                                    old + 4,
                                    old * 2,
                                    old ^ (uint64_t)1 << PICK(8 * width),
                                    PICK(24),
                                    (uint64_t)EDGES[PICK(sizeof EDGES / sizeof *EDGES)]};
        const uint64_t new = choices[PICK(sizeof choices / sizeof *choices)];
        if (!PICK(8)) LLVMFuzzerMutate(start + at, width, width); /* it knows what the code compares with */
        else memcpy(start + at, &new, width);
        if (width < 8 || !old || old > 256 || PICK(2)) continue;
        /* A size, wherever it is, so that types agree. */
        for (size_t place = HEADER; place < HEADER + program; place += 8)
            if (word_at(file, place, 8) == old) memcpy(file + place, &new, 8);
    }
    return bytes;
}
