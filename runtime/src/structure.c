/* Walks every table, vector and string of the program, payloads too, as delegate_sdk/flat/decoder.py does.
 * Each is charged its bytes against the buffer's size, so offsets that share them cannot ask for more work. */
#include "model.h"

enum { END, SCALAR, TABLE, STRING, BYTES, NUMBERS, STRINGS, TABLES, NESTED };

typedef struct {
    const char *required; /* its name, if it is; the others' would only take room */
    uint8_t form; /* END after a table's last */
    uint8_t detail; /* a table's number, or the bytes of a scalar or an item */
} Row;

static const struct {
    const char *name;
    const Row *fields;
} TABLE_LAYOUTS[] = {LAYOUTS};

typedef struct {
    const dlg_options *limits;
    uint64_t nodes, budget;
} Walk;

static int check_root(Walk *walk, dlg_buffer *buffer, int table, const char *identifier);

static int charge(Walk *walk, uint64_t bytes) {
    REQUIRE(bytes <= walk->budget, "its tables, vectors or strings share or overlap their bytes");
    walk->budget -= bytes;
    return DLG_OK;
}

static int is_utf8(const uint8_t *text, size_t bytes) {
    static const uint32_t LEAST[] = {0, 0x80, 0x800, 0x10000};
    for (size_t at = 0; at < bytes;) {
        uint32_t point = text[at++];
        const size_t more = point < 0x80 ? 0 : point < 0xe0 ? 1 : point < 0xf0 ? 2 : 3;
        if (!more) continue;
        if (point < 0xc0 || point > 0xf7 || more > bytes - at) return 0;
        point &= 0x3fu >> more;
        for (size_t i = 0; i < more; i++, at++) {
            if (text[at] >> 6 != 2) return 0;
            point = point << 6 | (text[at] & 0x3fu);
        }
        if (point < LEAST[more] || point > 0x10ffff || (point >= 0xd800 && point < 0xe000)) return 0;
    }
    return 1;
}

static int check_string(Walk *walk, dlg_table start) {
    const dlg_vector text = dlg_vector_at(start, 1);
    TRY(charge(walk, 4 + (uint64_t)text.count));
    (void)dlg_string_at(start); /* finds a missing terminator */
    REQUIRE(is_utf8(start.buffer->data + text.at, text.count), "a text is not UTF-8");
    return DLG_OK;
}

static int check_table(Walk *walk, dlg_table table, int number, uint64_t depth);

static int check_vector(Walk *walk, dlg_table start, const Row *field, uint64_t depth) {
    const int holds_offsets = field->form == STRINGS || field->form == TABLES;
    const dlg_vector items = dlg_vector_at(start, holds_offsets ? 4 : field->form == NESTED ? 1 : field->detail);
    TRY(charge(walk, 4 + (uint64_t)items.count * items.item_bytes));
    if (field->form == NESTED && items.count)
        return check_root(walk, &(dlg_buffer){start.buffer->data + items.at, items.count, 0}, field->detail, "DLGP");
    if (field->form == TABLES && field->detail == Node_TABLE)
        TRY(dlg_check_limit(walk->nodes += items.count, walk->limits->max_nodes, "max_nodes", "the file's nodes"));
    for (size_t i = 0; holds_offsets && i < items.count && !start.buffer->damaged; i++) {
        const dlg_table item = dlg_item_table(items, i);
        TRY(field->form == STRINGS ? check_string(walk, item) : check_table(walk, item, field->detail, depth + 1));
    }
    return DLG_OK;
}

static int check_table(Walk *walk, dlg_table table, int number, uint64_t depth) {
    TRY(dlg_check_limit(depth, walk->limits->max_nesting, "max_nesting", "the depth of the file's tables"));
    TRY(charge(walk, 4));
    const uint64_t vtable_bytes = dlg_read(table.buffer, dlg_vtable(table), 2);
    int slot = 0;
    for (const Row *field = TABLE_LAYOUTS[number].fields; field->form && !table.buffer->damaged; field++, slot++) {
        const size_t at = dlg_field(table, slot);
        if (!at && field->required && !table.buffer->damaged)
            return dlg_fail(DLG_ERROR_FORMAT, "is malformed (a %s lacks its %s); lower the model again",
                            TABLE_LAYOUTS[number].name, field->required);
        if (!at) continue;
        if (field->form == SCALAR) dlg_read(table.buffer, at, field->detail);
        else if (field->form == TABLE) TRY(check_table(walk, dlg_field_table(table, slot), field->detail, depth + 1));
        else if (field->form == STRING) TRY(check_string(walk, dlg_field_table(table, slot)));
        else TRY(check_vector(walk, dlg_field_table(table, slot), field, depth));
    }
    REQUIRE(!table.buffer->damaged, "an offset leads outside its buffer");
    REQUIRE(vtable_bytes >= 4 && vtable_bytes % 2 == 0, "a table has a broken list of fields");
    REQUIRE(vtable_bytes <= 4 + 2 * (uint64_t)slot, "a table has fields that its format does not");
    return DLG_OK;
}

static int check_root(Walk *walk, dlg_buffer *buffer, int table, const char *identifier) {
    const uint64_t outer = walk->budget;
    const dlg_table root = dlg_root(buffer, identifier);
    REQUIRE(root.at, "a buffer lacks its identifier or its root");
    walk->budget = buffer->bytes;
    TRY(check_table(walk, root, table, 1));
    walk->budget = outer;
    return DLG_OK;
}

int dlg_check_structure(dlg_buffer *program, const dlg_options *limits) {
    return check_root(&(Walk){limits, 0, 0}, program, Program_TABLE, "DLG1");
}
