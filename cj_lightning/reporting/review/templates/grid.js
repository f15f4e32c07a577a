// The tiles. A page has as many as fit without scrolling, so that a bulk action covers only samples on screen.
const MIN_VIEWING_TIME = 300; // ms that a page is shown before it accepts a bulk action, so that a double press decides one
const grid = { columnCount: 1, pageSize: 1, tiles: new Map(), firstSuspect: undefined, lockTimer: undefined };

const getPageStart = () => selection.index - (selection.index % grid.pageSize);

// The marked suspects on screen, and the other undecided ones.
function getBulkTargets() {
  const suspects = [...grid.tiles.keys()].filter((suspect) => isOnScreen(grid.tiles.get(suspect)));
  const isMarked = (suspect) => selection.marked.has(suspect);
  return { marked: suspects.filter(isMarked), unmarked: suspects.filter((suspect) => !isMarked(suspect) && !isDecided(suspect)) };
}

function updatePageSize() {
  const style = getComputedStyle($("grid"));
  const gap = parseFloat(style.rowGap);
  const countTiles = (length, name) => Math.max(1, Math.floor((length + gap) / (parseFloat(style.getPropertyValue(name)) + gap)));
  const [rowCount, columnCount] = [countTiles($("grid").clientHeight, "--tile-height"), countTiles($("grid").clientWidth, "--tile-width")];
  Object.assign(grid, { columnCount, pageSize: rowCount * columnCount });
  $("grid").style.gridTemplate = `repeat(${rowCount}, minmax(0, 1fr)) / repeat(${columnCount}, minmax(0, 1fr))`;
}

// With `isRange`, marks every tile from the anchor to `index`.
function toggleMark(index, isRange) {
  const { suspects, marked, anchorIndex } = selection;
  if (isRange) {
    for (const suspect of suspects.slice(Math.min(anchorIndex, index), Math.max(anchorIndex, index) + 1)) {
      if (grid.tiles.has(suspect)) marked.add(suspect);
    }
  } else {
    if (!marked.delete(suspects[index])) marked.add(suspects[index]);
    selection.anchorIndex = index;
  }
  selectIndex(index);
}

function toggleAllMarks() {
  const { marked, unmarked } = getBulkTargets();
  selection.marked = new Set(marked.length ? [] : unmarked);
}

function createTile(suspect) {
  const onclick = createHandler(({ shiftKey }) => {
    const index = selection.suspects.indexOf(suspect);
    if (selection.mode === "grid") toggleMark(index, shiftKey);
    else selectIndex(index);
  });
  const title = [`Sample ${suspect.id}: ${suspect.pair.title}`, suspect.path].filter(Boolean).join("\n");
  const id = createElement("small", {}, createElement("bdi", {}, suspect.id));
  const captions = [createElement("span", {}, suspect.pair.heading), createElement("span", { className: "outcome" })];
  return createElement("button", { title, onclick }, createCompactPreview(suspect), createElement("div", {}, id, ...captions));
}

function lockBulkActions() {
  const setLocked = (isLocked) => ($("accept-page").ariaDisabled = isLocked);
  setLocked(true);
  clearTimeout(grid.lockTimer);
  grid.lockTimer = setTimeout(setLocked, MIN_VIEWING_TIME, false);
}

function renderGrid() {
  const isGridMode = selection.mode === "grid";
  $("bulk-actions").hidden = !isGridMode || selection.isAtEnd;
  $("grid").hidden = isGridMode && selection.isAtEnd;
  if (!$("grid").hidden) updatePageSize();
  const start = getPageStart();
  const suspects = selection.suspects.slice(start, start + grid.pageSize);
  const isSamePage = suspects.length === grid.tiles.size && suspects.every((suspect, index) => grid.tiles.get(suspect) === $("grid").children[index]);
  if (!isSamePage) {
    grid.tiles = new Map(suspects.map((suspect) => [suspect, createTile(suspect)]));
    $("grid").replaceChildren(...grid.tiles.values());
    lockBulkActions();
  }
  for (const [suspect, tile] of grid.tiles) {
    const isMarked = isGridMode && selection.marked.has(suspect);
    const isCurrent = suspect === selection.suspects[selection.index];
    Object.assign(tile, { className: getAction(suspect), ariaPressed: isGridMode ? isMarked : null, tabIndex: isCurrent ? 0 : -1 });
    tile.ariaCurrent = isCurrent && !selection.isAtEnd;
    tile.querySelector(".outcome").textContent = isMarked ? "Exception" : describeDecision(suspect, view.short_value_names) || (suspect.is_outlier ? "→ drop" : suspect.pair.detail);
  }
  const rangeText = `${formatCount(start + 1)}–${formatCount(start + suspects.length)} of ${formatCount(selection.suspects.length)}`;
  $("range").textContent = suspects.length ? rangeText : "";
  if (isGridMode) renderBulkActions();
}

function renderBulkActions() {
  const { marked, unmarked } = getBulkTargets();
  const [unmarkedCount, markedCount] = [unmarked.length, marked.length];
  $("accept-page-text").textContent = `${view.has_masks ? "Relabel" : "Accept"} ${unmarkedCount}${markedCount ? `, keep ${markedCount}` : ""}`;
  $("mark-all-text").textContent = markedCount ? "Unmark all" : "Mark all";
  for (const button of $("marked-actions").querySelectorAll("button")) button.ariaDisabled = !markedCount;
}
