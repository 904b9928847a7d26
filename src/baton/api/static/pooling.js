// What the chat box asks of a model that writes no text. Each line of the box is one text.

import { count } from "./format.js";
import { post } from "./server.js";

const SHOWN_VALUES = 4;

const dot = (a, b) => a.reduce((sum, value, index) => sum + value * b[index], 0);
const cosine = (a, b) => dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b));

/** By task: each sends its request, and gives the reply's `id` and the `lines` to show. */
const TASKS = {
  async embedding(model, texts, signal) {
    const { id, data } = await post("v1/embeddings", { model, input: texts }, signal);
    const [first, ...others] = data.map((each) => each.embedding);
    const start = first.slice(0, SHOWN_VALUES).map((value) => value.toFixed(3));
    const cosines = others.map((other, index) => `cosine ${cosine(first, other).toFixed(3)}: ${texts[index + 1]}`);
    return { id, lines: [`${count(first.length)} dimensions: ${start.join(", ")}, …`, ...cosines] };
  },

  async reranking(model, [query, ...documents], signal) {
    if (!documents.length) return { lines: ["Put the documents below the query, one on each line."] };
    const { id, results } = await post("v1/rerank", { model, query, documents }, signal);
    return { id, lines: results.map((each) => `${each.relevance_score.toFixed(3)}: ${documents[each.index]}`) };
  },

  async classification(model, texts, signal) {
    const { id, data } = await post("classify", { model, input: texts }, signal);
    const line = ({ index, label, probs }) => `${label} ${Math.max(...probs).toFixed(3)}: ${texts[index]}`;
    return { id, lines: data.map(line) };
  },
};

export function pool(task, model, prompt, signal) {
  const texts = prompt.split("\n").filter((line) => line.trim());
  return TASKS[task](model, texts.length ? texts : [prompt], signal);
}
