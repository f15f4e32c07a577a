// Which suspects are listed, and which one is current.
const selection = {
  mode: "single", // or "grid", "measure" or "findings"
  pair: null,
  suspects: [], // fixed until a filter changes, so that tiles do not move as they are decided
  index: 0,
  isAtEnd: false, // no undecided suspect is left in the list, and no key decides
  marked: new Set(), // the exceptions in the grid
  anchorIndex: 0, // of a range of marks
};

const FIXED_LISTS = { measure: view.measurement_indices, findings: view.finding_indices }; // by mode

const getCurrentSuspect = () => (selection.isAtEnd ? undefined : selection.suspects[selection.index]);
const getQuery = () => $("search").value.trim().toLowerCase();
const hasSearchFilter = () => !(selection.mode in FIXED_LISTS) && (getQuery() !== "" || $("decision-filter").value !== "all");

function listSuspects() {
  if (selection.mode in FIXED_LISTS) return FIXED_LISTS[selection.mode].map((index) => allSuspects[index]);
  const [query, action] = [getQuery(), $("decision-filter").value];
  const candidates = selection.pair?.suspects ?? (hasSearchFilter() ? allSuspects.filter(isListable) : queue.suspects);
  const suspects = candidates.filter((suspect) => action === "all" || getAction(suspect) === action);
  if (!query) return suspects;
  const hasId = (suspect) => suspect.id.trim().toLowerCase() === query;
  const getSearchText = (suspect) => (suspect.searchText ??= [suspect.id, suspect.path, suspect.text?.join("")].join("\n").toLowerCase());
  return suspects.filter((suspect) => getSearchText(suspect).includes(query)).sort((a, b) => hasId(b) - hasId(a));
}

// A search also finds the unflagged samples that were decided while measuring.
function isListable(suspect, index) {
  return index < queue.suspects.length || isDecided(suspect);
}

function selectIndex(index) {
  Object.assign(selection, { index: clampIndex(index, selection.suspects), isAtEnd: !selection.suspects.length });
}

// Selects the first undecided suspect from `startIndex`, wrapping around, or else the end of the list.
function selectUndecided(startIndex) {
  const findFrom = (start) => selection.suspects.findIndex((suspect, index) => index >= start && !isDecided(suspect));
  const index = [startIndex, 0].map(findFrom).find((each) => each >= 0);
  if (index === undefined) selection.isAtEnd = true;
  else selectIndex(index);
}

function updateList(changes = {}) {
  Object.assign(selection, changes, { marked: new Set(), anchorIndex: 0 });
  selection.suspects = listSuspects();
  selectIndex(0);
  if (!hasSearchFilter()) selectUndecided(0);
}

// Lists one pair, or with `null` every suspect, without a search.
function resetFilters(pair = null) {
  $("search").value = "";
  $("decision-filter").value = "all";
  updateList({ pair, mode: selection.mode in FIXED_LISTS ? "single" : selection.mode });
}

function setMode(mode) {
  if (mode in FIXED_LISTS || selection.mode in FIXED_LISTS) updateList({ mode, pair: null });
  else selection.mode = mode;
}

// Changes the filters if they hide `suspect`.
function selectSuspect(suspect) {
  if (!selection.suspects.includes(suspect)) resetFilters();
  for (const mode in FIXED_LISTS) if (!selection.suspects.includes(suspect)) setMode(mode);
  selectIndex(selection.suspects.indexOf(suspect));
}

function formatLink({ id, position }) {
  return `#${new URLSearchParams(position === undefined ? { id } : { id, position })}`;
}

function findLinkedSuspect() {
  const { id, position } = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  return allSuspects.find((suspect) => suspect.id === id && [undefined, String(suspect.position)].includes(position));
}
