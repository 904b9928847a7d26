// Turns two readings of the server's totals into the figures of the time between them.

function latency(before, after) {
  const counts = after.counts.map((count, index) => count - before.counts[index]);
  const total = counts.at(-1);
  if (!total) return [null, null];
  return [(after.sum_ms - before.sum_ms) / total, quantile(0.95, after.bounds_ms, counts)];
}

/** Interpolated within its bucket, as Prometheus does. */
function quantile(share, bounds, counts) {
  const rank = share * counts.at(-1);
  const index = counts.findIndex((count) => count >= rank);
  if (index === bounds.length) return bounds.at(-1);
  const [low, below] = index ? [bounds[index - 1], counts[index - 1]] : [0, 0];
  return low + ((bounds[index] - low) * (rank - below)) / (counts[index] - below);
}

export function rates(before, after, seconds) {
  const more = (group, name) => after[group][name] - before[group][name];
  const prompt = more("tokens", "prompt");
  const errors = more("requests", "failed") + more("requests", "overloaded");
  return {
    ttft: latency(before.ttft, after.ttft),
    latency: latency(before.ttft, after.ttft),
    texts: [(after.ttft.counts.at(-1) - before.ttft.counts.at(-1)) / seconds],
    reading: [prompt / seconds],
    gap: latency(before.gap, after.gap),
    throughput: [more("tokens", "generation") / seconds, prompt / seconds],
    cache: [prompt ? (100 * more("tokens", "cached")) / prompt : null],
    drafts: [more("tokens", "accepted") / seconds, more("tokens", "drafted") / seconds],
    errors: [errors / seconds, more("requests", "invalid") / seconds],
  };
}

/** Totals only grow, unless the server has been started again. */
export function follows(before, after) {
  const grew = (group) => Object.keys(after[group]).every((n) => after[group][n] >= before[group][n]);
  return grew("tokens") && grew("requests");
}
