// The user's decisions, and their storage in the browser.

/**
 * The history of decisions on one run. Its last entry for an item is that item's decision.
 *
 * A decision is `{action}`, or `{action, subjectName}` for a move to a typed name. Null clears the item.
 */
class DecisionLog {
  #storageKey;
  #entries = [];
  #decisions = new Map();

  /** False once the browser has refused to read or write the log. */
  isStored = true;

  /** Load the log of the run `runId`. Call `onChange` whenever another tab changes it. */
  constructor(runId, onChange) {
    this.#storageKey = `faceworth-review-${runId}`;
    this.#load();
    window.addEventListener("storage", (event) => {
      if (event.key === this.#storageKey) {
        this.#load();
        onChange();
      }
    });
  }

  get canUndo() {
    return this.#entries.length > 0;
  }

  /** Return the decision on `item`, or null. */
  getDecision(item) {
    return this.#decisions.get(item.key) ?? null;
  }

  /** Record a decision on `item`. */
  setDecision(item, decision) {
    this.#entries.push([item.key, decision]);
    this.#store();
  }

  /** Remove the last entry, and return the key of its item. */
  undoDecision() {
    const [itemKey] = this.#entries.pop();
    this.#store();
    return itemKey;
  }

  #load() {
    try {
      this.#entries = JSON.parse(localStorage.getItem(this.#storageKey) ?? "[]");
    } catch {
      this.isStored = false;
    }
    this.#decisions = new Map(this.#entries);
  }

  #store() {
    this.#decisions = new Map(this.#entries);
    try {
      localStorage.setItem(this.#storageKey, JSON.stringify(this.#entries));
      this.isStored = true;
    } catch {
      this.isStored = false;
    }
  }
}
