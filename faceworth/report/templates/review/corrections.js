// From decisions to the table for `faceworth label --corrections`, which has one row for each image.

function getSubjectKey(subject) {
  return JSON.stringify([subject.dataset, subject.name]);
}

function getImageKey(image) {
  return JSON.stringify([image.dataset, image.sampleId]);
}

/** The merged subjects. Merges that share a subject form a chain, whose last subject receives all images. */
class Merges {
  #targets = new Map();

  constructor(data, log) {
    for (const item of data.items) {
      const action = log.getDecision(item)?.action;
      if (action === "merge-right") {
        this.#addMerge(data.subjects[item.left], data.subjects[item.right]);
      } else if (action === "merge-left") {
        this.#addMerge(data.subjects[item.right], data.subjects[item.left]);
      }
    }
  }

  /** Return the subject that receives the images of `subject`, which is itself unless it is merged. */
  resolveSubject(subject) {
    let resolved = subject;
    while (this.isMerged(resolved)) {
      resolved = this.#targets.get(getSubjectKey(resolved));
    }
    return resolved;
  }

  isMerged(subject) {
    return this.#targets.has(getSubjectKey(subject));
  }

  #addMerge(source, target) {
    const sourceKey = getSubjectKey(this.resolveSubject(source));
    const resolvedTarget = this.resolveSubject(target);
    if (sourceKey !== getSubjectKey(resolvedTarget)) {
      this.#targets.set(sourceKey, resolvedTarget);
    }
  }
}

/** Return the subject that a `move` decision on the photo `item` names. */
function getMoveTarget(data, item, decision) {
  if (decision.subjectName === undefined) {
    return data.subjects[item.resembledSubject];
  }
  return { dataset: data.subjects[item.subject].dataset, name: decision.subjectName };
}

/** The corrections of a run, by image. Each is `{image, action}`, and a move also has its `target` subject. */
class CorrectionTable {
  #corrections = new Map();

  constructor(earlierCorrections) {
    for (const correction of earlierCorrections) {
      this.#corrections.set(getImageKey(correction.image), correction);
    }
  }

  /** Keep `image` in its subject. An earlier move stays, because it is what put the image there. */
  keepImage(image) {
    if (!this.#corrections.has(getImageKey(image))) {
      this.#corrections.set(getImageKey(image), { image, action: "keep" });
    }
  }

  dropImage(image) {
    this.#corrections.set(getImageKey(image), { image, action: "drop" });
  }

  moveImage(image, target) {
    this.#corrections.set(getImageKey(image), { image, action: "move", target });
  }

  listCorrections() {
    return [...this.#corrections.values()];
  }
}

/** Return the earlier corrections and those of the decisions. A photo's own decision overrides that on its subject. */
function computeCorrections(data, log) {
  const table = new CorrectionTable(data.earlierCorrections);
  const merges = new Merges(data, log);
  const decidedItems = data.items.filter((item) => log.getDecision(item) !== null);

  for (const subject of data.subjects.filter((subject) => merges.isMerged(subject))) {
    // A move confirms an image's subject, so a photo that seems to show another person needs its own decision.
    const movedImages = subject.images.filter((image) => !image.flags.includes("wrong_subject"));
    movedImages.forEach((image) => table.moveImage(image, merges.resolveSubject(subject)));
  }
  for (const item of decidedItems) {
    if (item.kind === "photo") {
      applyPhotoDecision(table, data, merges, item, log.getDecision(item));
    } else if (log.getDecision(item).action === "keep") {
      // If one of the two is merged, the subject that receives its images is the one to confirm.
      keepSubject(table, merges.resolveSubject(data.subjects[item.left]));
      keepSubject(table, merges.resolveSubject(data.subjects[item.right]));
    }
  }
  return table.listCorrections().map((correction) => {
    if (correction.action !== "move") {
      return correction;
    }
    return { ...correction, target: merges.resolveSubject(correction.target) };
  });
}

function applyPhotoDecision(table, data, merges, item, decision) {
  const subject = data.subjects[item.subject];
  if (decision.action === "keep" && merges.isMerged(subject)) {
    table.moveImage(item.image, merges.resolveSubject(subject));
  } else if (decision.action === "keep") {
    table.keepImage(item.image);
  } else if (decision.action === "drop") {
    table.dropImage(item.image);
  } else {
    table.moveImage(item.image, getMoveTarget(data, item, decision));
  }
}

/** Confirm that `subject` is a person of its own. `keep` clears every flag, so images with other flags get no row. */
function keepSubject(table, subject) {
  const unflaggedImages = subject.images.filter((image) => image.flags.every((flag) => flag === "duplicate_subject"));
  unflaggedImages.forEach((image) => table.keepImage(image));
}

/** Return the CSV file. Its byte order mark makes spreadsheets read it as UTF-8. */
function formatCorrections(corrections) {
  const header = ["dataset", "sample_id", "action", "subject"];
  const movesBetweenDatasets = corrections.some((correction) => getOtherDataset(correction) !== "");
  if (movesBetweenDatasets) {
    header.push("subject_dataset");
  }
  const lines = [header.join(",")];
  for (const correction of corrections) {
    const { image, action, target } = correction;
    const cells = [image.dataset, image.sampleId, action, target?.name ?? ""];
    if (movesBetweenDatasets) {
      cells.push(getOtherDataset(correction));
    }
    lines.push(cells.map(formatCell).join(","));
  }
  return `\uFEFF${lines.join("\r\n")}\r\n`;
}

/** Return the data set that `correction` moves its image to, or "" if the image stays in its own. */
function getOtherDataset({ image, target }) {
  return target && target.dataset !== image.dataset ? target.dataset : "";
}

/** Escape `text` as filesystem/csv_files.py does, so that a spreadsheet does not evaluate it as a formula. */
function formatCell(text) {
  const needsApostrophe = /^(\s*[=+\-@]|[\t\r'])/.test(text);
  const escaped = needsApostrophe ? `'${text}` : text;
  // Some spreadsheets split at semicolons and tabs, and would evaluate what follows one.
  const needsQuotes = /[",;\t\r\n]/.test(escaped);
  return needsQuotes ? `"${escaped.replaceAll('"', '""')}"` : escaped;
}
