// Divides a leg's time into phases, each with its start and end in ms since the request arrived.

/** `now` ends a leg that is still going. A choice's first leg has waited since the arrival. */
export function phases(leg, isFirst, now) {
  const end = leg.ended_ms ?? now;
  const started = leg.started_ms ?? leg.routed_ms;
  const computing = leg.computing_ms ?? (leg.first_token_ms === null ? end : started);
  const firstToken = leg.first_token_ms ?? end;
  const start = isFirst ? 0 : leg.routed_ms;
  if (leg.stage === "encode") {
    return spans(start, [["queue", computing], ["encode", end]]);
  }
  // The copying's length is measured, but not when it ran. It is drawn where the leg takes over.
  const copied = Math.min(computing, started + leg.transfer_ms);
  const takes = leg.stage === "decode";
  const prefills = !takes || leg.computed_prompt_tokens > 1;
  return spans(start, [
    [takes ? "reserved" : "queue", copied - leg.transfer_ms],
    ["transfer", copied],
    ["queue", computing],
    ["prefill", leg.stage === "prefill" ? end : prefills ? firstToken : computing],
    ["decode", end],
  ]);
}

/** Each phase starts where the last one ended. Empty ones are left out, and equal ones joined. */
function spans(start, ends) {
  const found = [];
  for (const [name, end] of ends) {
    if (end <= start) continue;
    if (found.at(-1)?.name === name) found.at(-1).end = end;
    else found.push({ name, start, end });
    start = end;
  }
  return found;
}
