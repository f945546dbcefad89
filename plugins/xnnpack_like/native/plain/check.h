/* Assertions on data. */
#include "plain.h"

typedef struct {
    void *condition, *numbers[2];
    i64 count;
} assertion_args;

static void check_condition(const assertion_args *c, i64 task, const Worker *worker) {
    const i64 *first = c->numbers[0], *second = c->numbers[1];
    if (memchr(c->condition, 0, (size_t)c->count)) refuse(worker, first ? *first : 0, second ? *second : 0);
}
PLAIN_KERNEL(check_condition, assertion_args);

static void assertion(Builder *b, const Operator *op) {
    const View condition = dense(b, operand(b, 1), order_of(operand(b, 1)));
    require(b, condition.type == TYPE_bool, "the condition is not bool");
    Call *call = begin(b, &check_condition_kernel);
    assertion_args *c = (assertion_args *)&call->args;
    call->complaint = (Complaint){Check_message(op->options), op->input_count - 2};
    for (i64 i = 2; i < op->input_count; i++) {
        require_sizes(b, count_of(operand(b, i)) == 1, "a number in its message is not one element");
        bind(b, call, &c->numbers[i - 2], index_operand(b, i));
    }
    c->count = count_of(condition);
    bind(b, call, &c->condition, condition);
    add_call(b, call, c->count > 0);
    give(b, 0, operand(b, 0));
}

static const OperatorKind Check_kind = {2, 4, 1, 1, NULL, assertion};
