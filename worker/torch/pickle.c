/* The opcodes are those of protocol 2, which torch.save uses, under their names in Python's pickletools. */
#include "worker/torch/pickle.h"

#include "common/check.h"
#include "common/numbers.h"
#include "worker/torch/cursor.h"

enum opcode {
    MARK = '(',
    EMPTY_TUPLE = ')',
    STOP = '.',
    BINFLOAT = 'G',
    BININT = 'J',
    BININT1 = 'K',
    BININT2 = 'M',
    NONE = 'N',
    BINPERSID = 'Q',
    REDUCE = 'R',
    BINUNICODE = 'X',
    EMPTY_LIST = ']',
    APPEND = 'a',
    BUILD = 'b',
    GLOBAL = 'c',
    APPENDS = 'e',
    BINGET = 'h',
    LONG_BINGET = 'j',
    BINPUT = 'q',
    LONG_BINPUT = 'r',
    SETITEM = 's',
    TUPLE = 't',
    SETITEMS = 'u',
    EMPTY_DICT = '}',
    PROTO = 0x80,
    TUPLE1 = 0x85,
    TUPLE2 = 0x86,
    TUPLE3 = 0x87,
    NEWTRUE = 0x88,
    NEWFALSE = 0x89,
    LONG1 = 0x8a,
};

static const char ordered_dict[] = "collections.OrderedDict";
static const char *const known_globals[] = {
    ordered_dict,
    "torch._utils._rebuild_tensor_v2",
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_parameter_with_state",
    "torch._tensor._rebuild_from_type_v2",
    "torch.Tensor",
    "torch.DoubleStorage",
    "torch.FloatStorage",
    "torch.HalfStorage",
    "torch.BFloat16Storage",
    "torch.LongStorage",
    "torch.IntStorage",
    "torch.ShortStorage",
    "torch.CharStorage",
    "torch.ByteStorage",
    "torch.BoolStorage",
};

/* Each array has room for one element for every byte of the pickle. */
struct machine {
    struct cursor code;
    struct arena *arena;
    struct pickled **stack, **memo;
    size_t *marks; /* Depths of the stack. */
    size_t capacity, depth, mark_count;
    struct error *err;
};

static bool malformed(const struct machine *machine)
{
    return error_set(machine->err, ERROR_INVALID, "truncated or damaged; download the file again");
}

/* ---- The stack */

static bool push(struct machine *machine, struct pickled value)
{
    struct pickled *kept = ARENA_NEW(machine->arena, struct pickled);
    *kept = value;
    machine->stack[machine->depth++] = kept;
    return true;
}

/* The values above the latest mark. */
static size_t unmarked(const struct machine *machine)
{
    return machine->depth - (machine->mark_count ? machine->marks[machine->mark_count - 1] : 0);
}

static bool has_values(const struct machine *machine, size_t count)
{
    return unmarked(machine) >= count || malformed(machine);
}

static struct pickled *top(const struct machine *machine)
{
    return machine->stack[machine->depth - 1];
}

/* ---- Opcodes */

static bool push_integer(struct machine *machine, int64_t integer)
{
    return push(machine, (struct pickled){.kind = PICKLED_INTEGER, .integer = integer});
}

static bool push_signed(struct machine *machine, uint64_t bytes)
{
    if (bytes > sizeof(int64_t)) return malformed(machine);
    const uint64_t sign = bytes ? UINT64_C(1) << (8 * bytes - 1) : 0;
    return push_integer(machine, (int64_t)((cursor_number(&machine->code, bytes) ^ sign) - sign));
}

static bool push_string(struct machine *machine)
{
    const struct span text = cursor_take(&machine->code, cursor_number(&machine->code, 4));
    return push(machine, (struct pickled){.kind = PICKLED_STRING, .text = text});
}

static struct span take_line(struct cursor *code)
{
    const char *end = memchr(code->rest.data, '\n', code->rest.size);
    const struct span line = cursor_take(code, end ? (size_t)(end - code->rest.data) : code->rest.size);
    cursor_take(code, 1);
    return line;
}

static bool push_global(struct machine *machine)
{
    const struct span module = take_line(&machine->code), name = take_line(&machine->code);
    if (machine->code.overrun) return malformed(machine);
    for (size_t i = 0; i < COUNT_OF(known_globals); i++) {
        const struct span known = span_of(known_globals[i]), rest = span_from(known, module.size);
        if (span_starts_with(known, module) && rest.data[0] == '.' && span_equal(span_from(rest, 1), name))
            return push(machine, (struct pickled){.kind = PICKLED_GLOBAL, .text = known});
    }
    return error_set(machine->err, ERROR_UNSUPPORTED,
                     "names %.*s.%.*s, but only tensors are read; save the state dict as safetensors",
                     SPAN_EXCERPT(module), SPAN_EXCERPT(name));
}

static bool make_tuple(struct machine *machine, size_t count)
{
    if (!has_values(machine, count)) return false;
    struct pickled **items = ARENA_ARRAY(machine->arena, struct pickled *, count);
    machine->depth -= count;
    for (size_t i = 0; i < count; i++) items[i] = machine->stack[machine->depth + i];
    return push(machine, (struct pickled){.kind = PICKLED_TUPLE, .items = items, .count = count});
}

static void add_entry(struct machine *machine, const struct pickled *key, const struct pickled *value)
{
    struct pickled *owner = top(machine);
    struct pickled_entry *entry = ARENA_NEW(machine->arena, struct pickled_entry);
    *entry = (struct pickled_entry){key, value, owner->entries};
    owner->entries = entry;
    owner->count++;
}

/* `count` values, which are keys and values in turn, go into the dict below them. */
static bool set_items(struct machine *machine, size_t count)
{
    if (!has_values(machine, count + 1)) return false;
    machine->depth -= count;
    struct pickled *dict = top(machine), **pairs = machine->stack + machine->depth;
    if (count % 2 || dict->kind != PICKLED_DICT) return malformed(machine);
    for (size_t i = 0; i < count; i += 2) add_entry(machine, pairs[i], pairs[i + 1]);
    return true;
}

static bool append_items(struct machine *machine, size_t count)
{
    if (!has_values(machine, count + 1)) return false;
    machine->depth -= count;
    if (top(machine)->kind != PICKLED_LIST) return malformed(machine);
    for (size_t i = 0; i < count; i++) add_entry(machine, NULL, machine->stack[machine->depth + i]);
    return true;
}

/* Removes the latest mark, and applies `use` to the values above it. */
static bool with_marked(struct machine *machine, bool (*use)(struct machine *, size_t count))
{
    if (machine->mark_count == 0) return malformed(machine);
    const size_t count = unmarked(machine);
    machine->mark_count--;
    return use(machine, count);
}

static bool note_call(struct machine *machine)
{
    if (!has_values(machine, 2)) return false;
    machine->depth -= 2;
    const struct pickled *callee = machine->stack[machine->depth],
                         *arguments = machine->stack[machine->depth + 1];
    if (callee->kind != PICKLED_GLOBAL || arguments->kind != PICKLED_TUPLE) return malformed(machine);
    if (span_is(callee->text, ordered_dict) && arguments->count == 0)
        return push(machine, (struct pickled){.kind = PICKLED_DICT});
    return push(machine, (struct pickled){.kind = PICKLED_CALL,
                                          .text = callee->text,
                                          .items = arguments->items,
                                          .count = arguments->count});
}

static bool note_reference(struct machine *machine)
{
    if (!has_values(machine, 1)) return false;
    const struct pickled *id = machine->stack[--machine->depth];
    if (id->kind != PICKLED_TUPLE) return malformed(machine);
    return push(machine, (struct pickled){.kind = PICKLED_REFERENCE, .items = id->items, .count = id->count});
}

/* A state dict's attributes, such as the versions of its modules, do not matter. */
static bool drop_attributes(struct machine *machine)
{
    if (!has_values(machine, 2)) return false;
    machine->depth--;
    return true;
}

static bool remember(struct machine *machine, uint64_t index)
{
    if (index >= machine->capacity || unmarked(machine) == 0) return malformed(machine);
    machine->memo[index] = top(machine);
    return true;
}

static bool recall(struct machine *machine, uint64_t index)
{
    if (index >= machine->capacity || !machine->memo[index]) return malformed(machine);
    machine->stack[machine->depth++] = machine->memo[index];
    return true;
}

static bool perform(struct machine *machine, unsigned opcode)
{
    struct cursor *code = &machine->code;
    switch (opcode) {
    case PROTO: cursor_take(code, 1); return true;
    case MARK: machine->marks[machine->mark_count++] = machine->depth; return true;
    case NONE: return push(machine, (struct pickled){.kind = PICKLED_NONE});
    case NEWFALSE: return push_integer(machine, 0);
    case NEWTRUE: return push_integer(machine, 1);
    case BININT1: return push_integer(machine, (int64_t)cursor_number(code, 1));
    case BININT2: return push_integer(machine, (int64_t)cursor_number(code, 2));
    case BININT: return push_signed(machine, 4);
    case LONG1: return push_signed(machine, cursor_number(code, 1));
    case BINFLOAT: cursor_take(code, 8); return push(machine, (struct pickled){.kind = PICKLED_FLOAT});
    case BINUNICODE: return push_string(machine);
    case GLOBAL: return push_global(machine);
    case EMPTY_TUPLE: return make_tuple(machine, 0);
    case TUPLE1:
    case TUPLE2:
    case TUPLE3: return make_tuple(machine, opcode - TUPLE1 + 1);
    case TUPLE: return with_marked(machine, make_tuple);
    case EMPTY_LIST: return push(machine, (struct pickled){.kind = PICKLED_LIST});
    case APPEND: return append_items(machine, 1);
    case APPENDS: return with_marked(machine, append_items);
    case EMPTY_DICT: return push(machine, (struct pickled){.kind = PICKLED_DICT});
    case SETITEM: return set_items(machine, 2);
    case SETITEMS: return with_marked(machine, set_items);
    case REDUCE: return note_call(machine);
    case BINPERSID: return note_reference(machine);
    case BUILD: return drop_attributes(machine);
    case BINPUT: return remember(machine, cursor_number(code, 1));
    case LONG_BINPUT: return remember(machine, cursor_number(code, 4));
    case BINGET: return recall(machine, cursor_number(code, 1));
    case LONG_BINGET: return recall(machine, cursor_number(code, 4));
    default:
        return error_set(machine->err, ERROR_UNSUPPORTED,
                         "opcode 0x%02x is not supported; save the state dict as safetensors", opcode);
    }
}

const struct pickled *pickle_parse(struct span *code, struct arena *arena, struct error *err)
{
    const struct span bytes = *code;
    CHECK(bytes.size <= PICKLE_MAX_BYTES);
    struct machine machine = {.code = {.rest = bytes},
                              .arena = arena,
                              .stack = ARENA_ARRAY(arena, struct pickled *, bytes.size),
                              .memo = ARENA_ARRAY(arena, struct pickled *, bytes.size),
                              .marks = ARENA_ARRAY(arena, size_t, bytes.size),
                              .capacity = bytes.size,
                              .err = err};
    for (;;) {
        const unsigned opcode = (unsigned)cursor_number(&machine.code, 1);
        *code = machine.code.rest;
        if (opcode == STOP) return has_values(&machine, 1) ? top(&machine) : NULL;
        if (machine.code.overrun ? !malformed(&machine) : !perform(&machine, opcode)) return NULL;
    }
}
