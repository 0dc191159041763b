// The elements of one row of the page. Users' names are only ever inserted as text.

/** For each kind of item, the command of each key. `move-to` asks for a subject, and the others are decisions. */
const COMMANDS = {
  photo: [
    { key: "k", action: "keep", title: "Keep" },
    { key: "d", action: "drop", title: "Drop" },
    { key: "m", action: "move", title: "Move →" },
    { key: "t", action: "move-to", title: "Move to…" },
  ],
  pair: [
    { key: "k", action: "keep", title: "Different people" },
    { key: "m", action: "merge-right", title: "Merge →" },
    { key: "r", action: "merge-left", title: "← Merge" },
  ],
};

function formatCount(count) {
  return count.toLocaleString("en");
}

/** Return an element with `children`, which are elements or strings. */
function createElement(tagName, className, ...children) {
  const element = document.createElement(tagName);
  if (className) {
    element.className = className;
  }
  element.append(...children);
  return element;
}

/** Return `text` in an element that keeps its writing direction from affecting the text around it. */
function createName(text) {
  const element = createElement("bdi", "name");
  for (const part of text.split(/(?<=[/_])/)) {
    element.append(part, document.createElement("wbr")); // A long path wraps after its separators.
  }
  element.title = text;
  return element;
}

/** Creates the rows. */
class ItemRenderer {
  #data;
  #hasSeveralDatasets;

  constructor(data) {
    this.#data = data;
    this.#hasSeveralDatasets = new Set(data.subjects.map((subject) => subject.dataset)).size > 1;
  }

  /** Return the row of `item`, without its decision. */
  createRow(item) {
    const panels = item.kind === "photo" ? this.#createPhotoPanels(item) : this.#createPairPanels(item);
    const buttons = this.#listCommands(item).map((command) => this.#createButton(command));
    const controls = createElement("div", "controls", ...buttons, createElement("p", "decision"));
    return createElement("article", item.kind, ...panels, controls);
  }

  /** Return the elements and strings that state `decision`. */
  describeDecision(item, decision, merges) {
    if (decision === null) {
      return [];
    }
    if (decision.action === "drop") {
      return ["Dropped"];
    }
    if (decision.action === "keep") {
      return [item.kind === "photo" ? "Kept" : "Different people"];
    }
    if (decision.action === "move") {
      const target = merges.resolveSubject(getMoveTarget(this.#data, item, decision));
      return ["Moved to ", this.#createSubjectName(target)];
    }
    return ["Merged into ", this.#createSubjectName(merges.resolveSubject(this.#data.subjects[item.left]))];
  }

  #listCommands(item) {
    return COMMANDS[item.kind].filter((command) => command.action !== "move" || item.resembledSubject !== null);
  }

  #createButton(command) {
    const keyLabel = createElement("kbd", "", command.key.toUpperCase());
    const button = createElement("button", "", keyLabel, ` ${command.title}`);
    button.dataset.action = command.action;
    return button;
  }

  #createPhotoPanels(item) {
    const face = this.#data.faces[item.face];
    const subject = this.#data.subjects[item.subject];
    const ownPanel = this.#createSubjectPanel("Filed under", subject, item.face);
    const suspectPanel = createElement(
      "div",
      "suspect",
      createElement("h2", "", this.#describeSuspicion(item)),
      this.#createImage(face),
      createElement("p", "details", this.#describeDetails(item, face)),
      createName(face.sampleId),
    );
    if (item.resembledSubject === null) {
      return [ownPanel, suspectPanel, createElement("div", "subject absent", "It resembles no other subject.")];
    }
    const resembledSubject = this.#data.subjects[item.resembledSubject];
    return [ownPanel, suspectPanel, this.#createSubjectPanel("Resembles", resembledSubject)];
  }

  #describeSuspicion(item) {
    if (item.flags.includes("wrong_subject")) {
      return "Another person?";
    }
    return item.flags.includes("weak_reference") ? "A weak reference" : "No two photos agree";
  }

  #describeDetails(item, face) {
    const details = [face.role];
    if (item.flags.includes("duplicate_image")) {
      details.push("repeated");
    }
    if (item.similarity !== null) {
      details.push(`similarity ${item.similarity.toFixed(2)}`);
    }
    return details.join(" · ");
  }

  #createPairPanels(item) {
    const subjects = [this.#data.subjects[item.left], this.#data.subjects[item.right]];
    const [leftPanel, rightPanel] = subjects.map((subject) => {
      const unit = subject.images.length === 1 ? "image" : "images";
      return this.#createSubjectPanel(`${formatCount(subject.images.length)} ${unit} of`, subject);
    });
    const question = createElement("div", "question", "The same person?");
    const images = subjects.flatMap((subject) => subject.images);
    if (images.some((image) => image.flags.includes("wrong_subject"))) {
      question.append(createElement("p", "details", "A merge includes a suspect photo only if you keep that photo."));
    }
    return [leftPanel, question, rightPanel];
  }

  /** Return the name and the example faces of `subject`, except for the face with the index `excludedFace`. */
  #createSubjectPanel(title, subject, excludedFace = null) {
    const heading = createElement("h2", "", createElement("span", "", `${title} `), this.#createSubjectName(subject));
    const faceIndices = subject.faces.filter((faceIndex) => faceIndex !== excludedFace);
    const figures = faceIndices.map((faceIndex) => {
      const face = this.#data.faces[faceIndex];
      return createElement("figure", "", this.#createImage(face), createElement("figcaption", "", face.role));
    });
    if (figures.length === 0) {
      figures.push(createElement("p", "absent", "This run has no photo of it to compare with."));
    }
    return createElement("div", "subject", heading, createElement("div", "faces", ...figures));
  }

  #createSubjectName(subject) {
    return createName(this.#hasSeveralDatasets ? `${subject.name} (${subject.dataset})` : subject.name);
  }

  #createImage(face) {
    if (face.thumbnail === null) {
      const placeholder = createElement("div", "placeholder", "missing or changed");
      placeholder.title = face.sampleId;
      return placeholder;
    }
    const image = createElement("img", "");
    image.src = face.thumbnail;
    image.alt = face.sampleId;
    image.title = face.sampleId;
    return image;
  }
}
