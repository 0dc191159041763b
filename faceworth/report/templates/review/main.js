// The page's state and its handlers for keys and buttons.

const ITEMS_PER_PAGE = 20; // Only these have elements, so a key takes the same time with any number of items.

const data = JSON.parse(document.getElementById("data").textContent);
const log = new DecisionLog(data.runId, renderPage);
const renderer = new ItemRenderer(data);
const rowList = document.getElementById("items");
const moveDialog = document.getElementById("move-dialog");
const moveInput = document.getElementById("move-subject");
const saveDialog = document.getElementById("save-dialog");

let currentIndex = Math.max(findUndecidedIndex(0), 0);
let firstRenderedIndex = null;

/** Return the index of the first undecided item from `startIndex` on, wrapping around, or -1. */
function findUndecidedIndex(startIndex) {
  for (let offset = 0; offset < data.items.length; offset++) {
    const index = (startIndex + offset) % data.items.length;
    if (log.getDecision(data.items[index]) === null) {
      return index;
    }
  }
  return -1;
}

function getPageStart(index) {
  return index - (index % ITEMS_PER_PAGE);
}

function renderPage() {
  const pageStart = getPageStart(currentIndex);
  const pageItems = data.items.slice(pageStart, pageStart + ITEMS_PER_PAGE);
  if (pageStart !== firstRenderedIndex) {
    rowList.replaceChildren(...pageItems.map((item) => renderer.createRow(item)));
    firstRenderedIndex = pageStart;
  }
  const merges = new Merges(data, log);
  pageItems.forEach((item, offset) => {
    const row = rowList.children[offset];
    const decision = log.getDecision(item);
    row.setAttribute("aria-current", pageStart + offset === currentIndex);
    row.dataset.decision = decision?.action ?? "";
    row.querySelector(".decision").replaceChildren(...renderer.describeDecision(item, decision, merges));
  });
  renderStatus(pageStart, pageStart + pageItems.length);
}

function renderStatus(pageStart, pageStop) {
  const itemCount = data.items.length;
  const decidedCount = data.items.filter((item) => log.getDecision(item) !== null).length;
  const progress = `${formatCount(decidedCount)} of ${formatCount(itemCount)} decided`;
  document.getElementById("progress").textContent = decidedCount === itemCount ? `${progress}. Save them:` : progress;
  document.getElementById("progress-bar").value = decidedCount / itemCount;
  document.getElementById("page-position").textContent =
    `Rows ${formatCount(pageStart + 1)} to ${formatCount(pageStop)} of ${formatCount(itemCount)}`;
  document.getElementById("previous-page").disabled = pageStart === 0;
  document.getElementById("next-page").disabled = pageStop === itemCount;
  document.getElementById("undo").disabled = !log.canUndo;
  document.getElementById("storage-error").hidden = log.isStored;
}

/** Make the item at `index` the current one and scroll to it. An index outside the list changes nothing. */
function selectItem(index) {
  if (index >= 0 && index < data.items.length) {
    currentIndex = index;
  }
  renderPage();
  const row = rowList.children[currentIndex - firstRenderedIndex];
  row.scrollIntoView({ block: "center" });
}

function selectPage(pageOffset) {
  selectItem(getPageStart(currentIndex) + pageOffset * ITEMS_PER_PAGE);
}

function selectFirstItem(kind) {
  selectItem(data.items.findIndex((item) => item.kind === kind));
}

/** Apply one of COMMANDS to the current item. */
function runCommand(action) {
  const item = data.items[currentIndex];
  const needsSubject = action === "move-to" || (action === "move" && item.resembledSubject === null);
  if (needsSubject) {
    showMoveDialog(item);
  } else {
    decideCurrentItem({ action });
  }
}

function decideCurrentItem(decision) {
  log.setDecision(data.items[currentIndex], decision);
  selectItem(currentIndex + 1);
}

function clearCurrentItem() {
  const item = data.items[currentIndex];
  if (log.getDecision(item) !== null) {
    log.setDecision(item, null);
    renderPage();
  }
}

function undoLastDecision() {
  if (log.canUndo) {
    const itemKey = log.undoDecision();
    selectItem(data.items.findIndex((item) => item.key === itemKey));
  }
}

function showMoveDialog(item) {
  const { dataset } = data.subjects[item.subject];
  const subjects = data.subjects.filter((subject) => subject.dataset === dataset);
  const options = subjects.map((subject) => new Option("", subject.name));
  document.getElementById("subject-names").replaceChildren(...options);
  moveInput.value = "";
  moveDialog.showModal();
}

function submitMove(event) {
  const subjectName = moveInput.value.trim();
  if (subjectName === "") {
    event.preventDefault();
    return;
  }
  const ownSubject = data.subjects[data.items[currentIndex].subject];
  decideCurrentItem(subjectName === ownSubject.name ? { action: "keep" } : { action: "move", subjectName });
}

function saveCorrections() {
  const corrections = computeCorrections(data, log);
  // A browser renames a second download of one name, and the printed command would then apply the older file.
  const timestamp = new Date().toISOString().replace(/\D/g, "").slice(0, "YYYYMMDDhhmmss".length);
  const fileName = `corrections-${timestamp}.csv`;
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([formatCorrections(corrections)], { type: "text/csv" }));
  link.download = fileName;
  link.click();

  const counts = ["keep", "drop", "move"].map((action) => {
    const count = corrections.filter((correction) => correction.action === action).length;
    return `${formatCount(count)} to ${action}`;
  });
  document.getElementById("saved-file").textContent = fileName;
  document.getElementById("saved-counts").textContent = `Images: ${counts.join(", ")}.`;
  if (data.labelCommand !== null) {
    const words = `${data.labelCommand} ~/Downloads/${fileName}`.split(/(?<= )/);
    document.getElementById("label-command").replaceChildren(...words.map((word) => createElement("span", "", word)));
  }
  saveDialog.showModal();
}

const NAVIGATION_KEYS = new Map([
  ["arrowup", () => selectItem(currentIndex - 1)],
  ["arrowdown", () => selectItem(currentIndex + 1)],
  ["arrowleft", () => selectPage(-1)],
  ["arrowright", () => selectPage(1)],
  ["n", () => selectItem(findUndecidedIndex(currentIndex + 1))],
]);
const EDITING_KEYS = new Map([
  ["c", clearCurrentItem],
  ["u", undoLastDecision],
  ["s", saveCorrections],
]);

/** Return the key of `event` in lower case. In a layout without Latin letters, it is the letter of that position. */
function getKey(event) {
  const key = event.key.toLowerCase();
  if (!/^[a-z]/.test(key) && event.code.startsWith("Key")) {
    return event.code.slice("Key".length).toLowerCase();
  }
  return key;
}

/** Return the function that `event` triggers, or undefined. */
function findKeyHandler(event) {
  const key = getKey(event);
  if (event.ctrlKey || event.metaKey || event.altKey) {
    const isUndo = key === "z" && !event.altKey && !event.shiftKey;
    return isUndo ? undoLastDecision : undefined;
  }
  if (NAVIGATION_KEYS.has(key)) {
    return NAVIGATION_KEYS.get(key);
  }
  if (event.repeat) {
    return undefined; // A key that is held down must not decide rows that the user has not seen.
  }
  const command = COMMANDS[data.items[currentIndex].kind].find((candidate) => candidate.key === key);
  return command ? () => runCommand(command.action) : EDITING_KEYS.get(key);
}

function handleKey(event) {
  if (moveDialog.open || saveDialog.open) {
    return;
  }
  const handler = findKeyHandler(event);
  if (handler) {
    event.preventDefault();
    handler();
  }
}

function handleRowClick(event) {
  const row = event.target.closest("article");
  if (row === null) {
    return;
  }
  currentIndex = firstRenderedIndex + [...rowList.children].indexOf(row);
  renderPage();
  const button = event.target.closest("button");
  if (button) {
    runCommand(button.dataset.action);
  }
}

document.addEventListener("keydown", handleKey);
rowList.addEventListener("click", handleRowClick);
document.getElementById("move-form").addEventListener("submit", submitMove);
document.getElementById("cancel-move").addEventListener("click", () => moveDialog.close());
document.getElementById("show-photos")?.addEventListener("click", () => selectFirstItem("photo"));
document.getElementById("show-pairs")?.addEventListener("click", () => selectFirstItem("pair"));
document.getElementById("previous-page").addEventListener("click", () => selectPage(-1));
document.getElementById("next-page").addEventListener("click", () => selectPage(1));
document.getElementById("undo").addEventListener("click", undoLastDecision);
document.getElementById("save").addEventListener("click", saveCorrections);
window.addEventListener("beforeunload", (event) => {
  if (!log.isStored && log.canUndo) {
    event.preventDefault();
  }
});

history.scrollRestoration = "manual"; // After a reload, the first undecided row is the one to see.
if (currentIndex === 0) {
  renderPage();
} else {
  selectItem(currentIndex);
}
