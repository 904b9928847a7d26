"""Rearranges a conversation's turns into an order that its template accepts, dropping no text.

An order is written with a letter for each turn: `s` system, `u` user, `a` assistant, `t` a tool's
result, `c` an assistant's call, and `b` an assistant's turn with both text and a call.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from itertools import groupby, takewhile

from msgspec.structs import replace

from baton.text import cancel
from baton.text.conversation import Call, Turn, join, parts_of
from baton.text.tools.formats import ToolCallFormat
from baton.text.traced import trust

# Whether the template writes every turn of a conversation in this order.
Accepts = Callable[[str], bool]


def pair_results(turns: list[Turn], call_format: ToolCallFormat) -> list[Turn]:
    """Gives each call an id in the template's form, and each result its call's id and name.

    A result with no id answers the first open call of its name, or else the first open call.
    """
    names: dict[str, str] = {}
    open_calls: dict[tuple[str, str | None], deque[Call]] = defaultdict(deque)
    answered: set[str] = set()
    paired, number = [], 0
    for index, turn in enumerate(turns):
        cancel.check()
        if turn.calls:
            open_calls.clear()
            answered.clear()
            calls: list[Call] = []
            for given in turn.calls:
                unique = given.id and ("id", given.id) not in open_calls
                call_id = given.id if unique else f"call_{index}_{len(calls)}"
                calls.append(replace(given, id=call_format.fit_id(call_id, given.name, number)))
                number += 1
                names[given.id] = given.name
                for key in ("id", given.id), ("name", given.name), ("name", None):
                    open_calls[key].append(calls[-1])
            turn = replace(turn, calls=calls)
        elif turn.role == "tool":
            queue = open_calls[("id", turn.call_id) if turn.call_id else ("name", turn.name)]
            while queue and queue[0].id in answered:
                queue.popleft()
            if queue:
                call_id, name = queue[0].id, queue[0].name
                answered.add(call_id)
            else:
                name = names.get(turn.call_id or "", "")
                call_id = call_format.fit_id(turn.call_id or f"call_{index}", name)
            turn = replace(turn, call_id=call_id, name=turn.name or name)
        paired.append(turn)
    return paired


def fit_calls(
    turns: list[Turn],
    call_format: ToolCallFormat,
    accepts: Accepts,
    max_calls: int,
    has_result_role: bool,
) -> list[Turn]:
    """Fits tool calls to a template that writes `max_calls` in a turn, where 2 means any number.

    With `has_result_role`, a template that writes no calls still has turns for their results.
    """
    groups = list(_exchanges(_merge_runs(turns, accepts)))
    fitted: list[Turn] = []
    as_text = False
    for index, group in enumerate(groups):
        cancel.check()
        first = group[0]
        if not (first.calls or first.role == "tool"):
            if as_text and first.role == "user" and fitted[-1].role == "user":
                first = _merge([fitted.pop(), first])  # some templates insist that roles alternate
            fitted.append(first)
            as_text = False
            continue
        count = sum(turn.role == "tool" for turn in group)
        results = "tt" if count > max(len(first.calls), 1) else "t" * bool(count)
        following = groups[index + 1][0].role if index + 1 < len(groups) else ""
        rest = results + {"": "", "assistant": "au"}.get(following, "u")
        opening = "b" if first.calls and _has_text(first) else "c" if first.calls else ""
        # Some templates write only the calls of a turn that has text too.
        if (
            max_calls
            and opening == "b"
            and not accepts("ubt")
            and accepts("uactau")
            and accepts(f"uac{rest}")
        ):
            fitted.append(replace(first, calls=[]))
            group, opening = [Turn("assistant", calls=first.calls), *group[1:]], "c"
        # Other templates drop that text once the call is answered, as they do reasoning.
        elif max_calls and opening == "b" and accepts("ubt"):
            opening = "c"
        if as_text := not (max_calls and accepts(f"u{opening}{rest}")):
            if not max_calls and has_result_role and first.calls and accepts(f"ua{rest}"):
                fitted += [*_as_text([first], call_format), *group[1:]]
                as_text = False
            else:
                fitted += _as_text(group, call_format)
        else:
            fitted += group if max_calls > 1 else _one_call_a_turn(group)
    return fitted


def fit_roles(turns: list[Turn], accepts: Accepts) -> list[Turn]:
    fitted = _merge_runs(_fit_system_turns(turns, accepts), accepts)
    start = _count_leading_system_turns(fitted)
    if start < len(fitted) and fitted[start].role != "user":
        has_user = any(turn.role == "user" for turn in fitted)
        opening = "ct" if fitted[start].calls else fitted[start].role[0]
        if not accepts("s" * bool(start) + opening + "u" * has_user):
            fitted.insert(start, Turn("user"))
    return fitted


def keep_system_turns_in_place(turns: list[Turn]) -> list[Turn]:
    """Makes later system turns the user's, for a template that would move them to the top."""
    start = _count_leading_system_turns(turns)
    later = (replace(t, role="user") if t.role == "system" else t for t in turns[start:])
    return [*turns[:start], *later]


def _merge_runs(turns: list[Turn], accepts: Accepts) -> list[Turn]:
    """Merges consecutive user or assistant turns, if the template does not accept them."""
    merged: list[Turn] = []
    for role, group in groupby(turns, lambda turn: turn.role):
        run = list(group)
        order = {"user": "uauu", "assistant": "uactau" if run[-1].calls else "uaau"}.get(role)
        merged += [_merge(run)] if len(run) > 1 and order and not accepts(order) else run
    return merged


def _fit_system_turns(turns: list[Turn], accepts: Accepts) -> list[Turn]:
    """Merges any system turn that the template does not accept into the adjacent user turn."""
    count = _count_leading_system_turns(turns)
    leading, rest = turns[:count], turns[count:]
    if count > 1 and not accepts("ssu"):
        leading = [_merge(leading)]
    # Mistral's templates write the system turn only if the user's turn is the last.
    has_calls = any(turn.calls for turn in rest)  # or they have been rewritten as text
    endings = {"assistant": "sua", "tool": "suct" if has_calls else "suat"}
    keeps_first = not leading or accepts(endings.get(rest[-1].role, "su") if rest else "s")
    has_late = any(turn.role == "system" for turn in rest)
    keeps_late = not has_late or all(map(accepts, ["suasu", "susu", "usau", "uaus"]))
    if keeps_first and keeps_late:
        return leading + rest
    fitted, rest = (leading, rest) if keeps_first else ([], leading + rest)
    for is_input, group in groupby(rest, lambda turn: turn.role in ("system", "user")):
        run = list(group)
        if is_input and any(turn.role == "system" for turn in run):
            run = [replace(_merge(run), role="user")]
        fitted += run
    return fitted


def _count_leading_system_turns(turns: list[Turn]) -> int:
    return len(list(takewhile(lambda turn: turn.role == "system", turns)))


def _has_text(turn: Turn) -> bool:
    return any(not isinstance(part, str) or part.strip() for part in parts_of(turn.content))


def _merge(turns: list[Turn]) -> Turn:
    cancel.check()
    names = {turn.name for turn in turns}
    reasonings = [turn.reasoning for turn in turns if turn.reasoning]
    return Turn(
        turns[0].role,
        join("\n\n", *[turn.content for turn in turns if turn.content] or [""]),
        name=names.pop() if len(names) == 1 else None,
        calls=[call for turn in turns for call in turn.calls],
        reasoning=str(join("\n\n", *reasonings)) if reasonings else None,
    )


def _exchanges(turns: list[Turn]) -> Iterator[list[Turn]]:
    """Groups a turn's calls with the results that follow. Any other turn is a group by itself."""
    group: list[Turn] = []
    for turn in turns:
        if group and not (turn.role == "tool" and (group[0].calls or group[0].role == "tool")):
            yield group
            group = []
        group.append(turn)
    if group:
        yield group


def _one_call_a_turn(exchange: list[Turn]) -> list[Turn]:
    """Moves each call but the first to just before its result."""
    first, *results = exchange
    waiting = {call.id: Turn("assistant", calls=[call]) for call in first.calls[1:]}
    spread = [replace(first, calls=first.calls[:1])]
    if first.calls:  # results may come in any order
        results.sort(key=lambda result: result.call_id != first.calls[0].id)
    for result in results:
        if result.call_id in waiting:
            spread.append(waiting.pop(result.call_id))
        spread.append(result)
    return [*spread, *waiting.values()]


def _as_text(exchange: list[Turn], call_format: ToolCallFormat) -> list[Turn]:
    """Rewrites calls as the assistant's text, and their results as one user turn."""
    first, written = exchange[0], []
    if first.calls:
        calls = call_format.write([(call.name, call.arguments) for call in first.calls])
        gap = trust(call_format.bridge)
        text = join(gap, first.content, calls) if first.content else calls
        written.append(replace(first, content=text, calls=[]))
    if results := [turn for turn in exchange if turn.role == "tool"]:
        texts = [join(" ", f"Result of {r.name or 'the call'}:", r.content) for r in results]
        written.append(Turn("user", join("\n\n", *texts)))
    return written
