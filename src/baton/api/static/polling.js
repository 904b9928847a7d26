/** Runs `work` again and again, never twice at once, and not at all while the tab is hidden. */
export class Poll {
  #work;
  #pause;
  #timer;
  #state = "idle"; // or "busy", "owed" (busy, and asked for again) or "stopped"

  constructor(work, pauseMs) {
    this.#work = work;
    this.#pause = pauseMs;
    document.addEventListener("visibilitychange", this.now);
  }

  now = async () => {
    clearTimeout(this.#timer);
    if (this.#state === "busy") this.#state = "owed";
    if (this.#state !== "idle" || document.hidden) return;
    this.#state = "busy";
    try {
      await this.#work();
    } finally {
      if (this.#state !== "stopped") {
        this.#timer = setTimeout(this.now, this.#state === "owed" ? 0 : this.#pause);
        this.#state = "idle";
      }
    }
  };

  stop() {
    this.#state = "stopped";
    clearTimeout(this.#timer);
    document.removeEventListener("visibilitychange", this.now);
  }
}
