// What the panels need to know of the overview's models.

export const generates = ({ task }) => task === "chat" || task === "completion";

export const modelNamed = (overview, name) => overview.models.find(({ model }) => model === name);

/** Each name that a request can give, with the model that it reaches. */
export const choices = (overview) =>
  overview.models.flatMap((model) => [model.model, ...model.adapters].map((name) => ({ name, model })));

/** Where room is short, a name is shown without its owner or its folder, if it stays unique. */
export function shortName(overview, name) {
  const tail = (each) => each.replace(/^.*\/(?=.)/, "");
  const isShared = choices(overview).some((other) => other.name !== name && tail(other.name) === tail(name));
  return isShared ? name : tail(name);
}

/** Whether a worker has the weights that a swap is replacing. */
export const isOutgoing = (overview, { id, model }) => Boolean(modelNamed(overview, model)?.swap?.old_workers.includes(id));
