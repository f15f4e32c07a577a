// Event handling and the render loop: each event changes the state, and then the whole page is rendered from it.
const MODIFIER_BINDINGS = new Map([["s", COMMANDS.saveCorrections], ["z", COMMANDS.undoAction]]);
const GRID_BINDINGS = new Map([["arrowup", COMMANDS.selectAbove], ["arrowdown", COMMANDS.selectBelow]]);

function renderPage() {
  const focusedElement = document.activeElement;
  const wasTileFocused = focusedElement.parentNode === $("grid");
  renderProgress();
  renderEstimate();
  renderToolbar();
  renderCard();
  renderGrid();
  renderSidebar();
  if (wasTileFocused || !isDisplayed(focusedElement)) focusCurrent(wasTileFocused);
  if (location.hash && findLinkedSuspect()?.id !== getCurrentSuspect()?.id) history.replaceState(null, "", location.href.split("#")[0]);
}

function focusCurrent(prefersTile) {
  const tile = prefersTile || selection.mode === "grid" ? grid.tiles.get(getCurrentSuspect()) : undefined;
  (tile ?? (selection.isAtEnd ? $("next-step") : $("sample-card"))).focus({ preventScroll: true });
}

function createHandler(updateState) {
  return (event) => {
    updateState(event);
    renderPage();
  };
}

function runButton(button, event) {
  const { command } = button.dataset;
  const isRepeatedClick = event.detail > 1 && command in DECISION_COMMANDS;
  if (button.ariaDisabled !== "true" && !isRepeatedClick) COMMANDS[command](event);
}

// The displayed buttons define the key bindings, so a key never does what no button offers.
function findBinding(key, { target, ctrlKey, metaKey }) {
  if ($("picker").open) return target === $("picker-search") ? PICKER_BINDINGS.get(key) : undefined;
  if (target.matches("input")) {
    if (key === "enter") return () => focusCurrent();
    if (key === "escape" && target === $("search")) return () => (resetFilters(), target.blur());
    return (ctrlKey || metaKey) && key === "s" ? COMMANDS.saveCorrections : undefined;
  }
  if (ctrlKey || metaKey) return MODIFIER_BINDINGS.get(key);
  if (target.matches("select") && key.startsWith("arrow")) return undefined;
  if (key === "/") return COMMANDS.focusSearch;
  if (selection.mode === "grid" && key === " " && !target.matches("button, select")) return COMMANDS.markCurrent;
  if (selection.mode === "grid" && GRID_BINDINGS.has(key)) return GRID_BINDINGS.get(key);
  const button = [...document.querySelectorAll("[data-key]")].find((each) => each.dataset.key === key && isDisplayed(each));
  return button && ((event) => runButton(button, event));
}

function handleKey(event) {
  // With a non-Latin keyboard layout, use the physical key.
  const key = (/^[^\0-\x7f]$/.test(event.key) ? event.code.replace("Key", "") : event.key).toLowerCase();
  if (event.altKey || event.isComposing) return;
  const binding = findBinding(key, event);
  if (binding || (event.repeat && key === "enter")) event.preventDefault(); // a held Enter would click the focused button repeatedly
  if (binding && (!event.repeat || /^(arrow|page)/.test(key))) createHandler(binding)(event); // auto-repeat only navigates
}

function followLink() {
  const suspect = findLinkedSuspect();
  if (suspect) {
    if (selection.mode === "grid") setMode("single");
    selectSuspect(suspect);
  } else if (location.hash) showMessage("The linked sample is not on this page.");
}

let pendingFrame;
function scheduleRender() {
  cancelAnimationFrame(pendingFrame);
  pendingFrame = requestAnimationFrame(renderPage);
}

for (const button of document.querySelectorAll("[data-command]")) button.onclick = createHandler((event) => runButton(button, event));
$("search").oninput = $("decision-filter").onchange = createHandler(() => updateList());
$("pair-search").oninput = createHandler(createPairList);
document.addEventListener("keydown", handleKey);
addEventListener("hashchange", createHandler(followLink));
addEventListener("resize", scheduleRender);
addEventListener("scroll", scheduleRender);
addEventListener("storage", ({ key, storageArea }) => {
  if (storageArea !== store.area) return;
  if (key === null) store.isPersistent = false; // another page cleared the storage
  else store.reloadEntry(key);
  scheduleRender();
});
addEventListener("beforeunload", (event) => {
  if (!store.isPersistent && getRecords().length) event.preventDefault();
});

createMatrix();
createPairList();
resetFilters();
createHandler(followLink)();
