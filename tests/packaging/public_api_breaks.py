"""Which lines of an old API snapshot a newer one breaks. A line may change only by accepting more."""

import ast
import inspect
import re

Parameter = inspect.Parameter
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def alternatives(annotation):
    """The members of a union, with a Literal for each choice."""
    match annotation:
        case ast.BinOp(left, ast.BitOr(), right):
            return alternatives(left) + alternatives(right)
        case ast.Subscript(ast.Name("Literal") as literal, ast.Tuple(choices)):
            return [ast.Subscript(literal, choice) for choice in choices]
    return [annotation]


def covers(old, new):
    match old, new:
        case ast.Subscript(), ast.Subscript():
            return covers(old.value, new.value) and is_wider(old.slice, new.slice)
        case ast.Tuple(), ast.Tuple():
            return len(old.elts) == len(new.elts) and all(map(is_wider, old.elts, new.elts))
    return ast.unparse(new) in ("Any", "object", ast.unparse(old))


def is_wider(old, new):
    if old is None or new is None:
        return new is None
    return all(any(covers(each, other) for other in alternatives(new)) for each in alternatives(old))


def parse(signature):
    """{name: (kind, annotation, default)} in order, and the result's annotation."""
    function = ast.parse(f"def f{signature}: ...").body[0]
    a = function.args
    defaults = dict(zip([*a.posonlyargs, *a.args][::-1], a.defaults[::-1], strict=False))
    defaults |= dict(zip(a.kwonlyargs, a.kw_defaults, strict=True))
    kinds = (*POSITIONAL, Parameter.VAR_POSITIONAL, Parameter.KEYWORD_ONLY, Parameter.VAR_KEYWORD)
    groups = zip(kinds, (a.posonlyargs, a.args, [a.vararg], a.kwonlyargs, [a.kwarg]), strict=True)
    return {
        each.arg: (kind, each.annotation, defaults.get(each) and ast.unparse(defaults[each]))
        for kind, group in groups
        for each in filter(None, group)
    }, function.returns


def call_fits(old, new, may_omit=lambda name: False, users_return=False):
    """A result may widen only where users return it. One that they receive may only narrow."""
    (before, result), (after, new_result) = parse(old), parse(new)
    for name, (kind, annotation, default) in before.items():
        if name not in after or after[name][0] != kind or not is_wider(annotation, after[name][1]):
            return False
        if default not in (None, after[name][2]):
            return False
        if kind in (*POSITIONAL, Parameter.VAR_POSITIONAL) and list(before).index(name) != list(after).index(name):
            return False
    added = [(name, kind, default) for name, (kind, _, default) in after.items() if name not in before]
    optional = all(default or kind in VARIADIC or may_omit(name) for name, kind, default in added)
    return optional and (is_wider(result, new_result) if users_return else is_wider(new_result, result))


def field_fits(old, new):
    before, after = (ast.parse(f"x{text}").body[0] for text in (old, new))
    same_default = before.value is None or (after.value and ast.unparse(before.value) == ast.unparse(after.value))
    return bool(same_default) and is_wider(before.annotation, after.annotation)


def items(text):
    return set(re.findall(r"[^\s,()\[\]]+", text))


def choices_fit(old, new):
    (facts, _, choices), (new_facts, _, new_choices) = old.partition(" choices="), new.partition(" choices=")
    same_need = old.endswith(" required") >= new.endswith(" required")
    return facts == new_facts and same_need and (not new_choices or (choices and items(choices) <= items(new_choices)))


def rules(current):
    """Patterns of (what a line is about)(what it says), each with the test that the new saying passes."""

    def constructor_fits(path, old, new):  # the defaults are on the lines of the fields
        defaulted = lambda name: any(line.startswith(f"{path}.{name}: ") and " = " in line for line in current)  # noqa: E731
        return call_fits(old, new, defaulted)

    return {
        r"(class [\w.]+)(\(.*)": lambda _, old, new: items(old) <= items(new),
        # A plugin names only the arguments that it needs.
        r"(hook \w+)(\(.*)": lambda _, old, new: call_fits(old, new, lambda name: True, users_return=True),
        r"(delegate_sdk.ir.Op.expand)(\(.*)": lambda _, old, new: call_fits(old, new, users_return=True),
        r"((?:def )?[\w.]+)(\(.* -> .*)": lambda _, old, new: call_fits(old, new),
        r"([\w.]+)(\(.*\))": constructor_fits,
        r"([\w.]+: the tuple )(.*)": lambda _, old, new: items(old) <= items(new),
        r"((?:\w*options )?[\w.]+)(: (?!an? |the |.* is the op ).*)": lambda _, old, new: field_fits(old, new),
        r"(argument .* [A-Z]\w+Action)(.*)": lambda _, old, new: choices_fit(old, new),
        r"([\w.]+: \w+)(\(.*\) is the op .*)": lambda _, old, new: op_class_fits(old, new),
        r"(op \w+ version )(\d+ .*)": lambda _, old, new: version_fits(old, new),
    }


def version_fits(old, new):
    """Another test demands a rule for each old version."""
    (version, attributes), (new_version, new_attributes) = old.split(" ", 1), new.split(" ", 1)
    return int(version) < int(new_version) and call_fits(attributes, new_attributes)


def op_class_fits(old, new):
    (attributes, operands), (new_attributes, new_operands) = old.split(" is the op "), new.split(" is the op ")
    return operands == new_operands and call_fits(attributes, new_attributes)


def still_holds(line, current):
    for pattern, fits in rules(current).items():
        if old := re.fullmatch(pattern, line):
            successors = (new for other in current if (new := re.fullmatch(pattern, other)) and new[1] == old[1])
            return any(fits(old[1], old[2], new[2]) for new in successors)
    return False


def breaks(released, current):
    current = set(current)
    return [line for line in released if line not in current and not still_holds(line, current)]
