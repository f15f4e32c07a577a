// The confident joint and the list of pairs. Both filter the suspects by pair.
const MAX_LISTED_PAIRS = 100;
const MAX_HEADER_ROW_LENGTH = 32; // characters
const pairButtons = { matrix: [], list: [] }; // [pair, button]

function createPairButton(pair, properties, ...children) {
  const onclick = createHandler(() => resetFilters(pair === selection.pair ? null : pair));
  return createElement("button", { ...properties, onclick }, ...children);
}

function createMatrix() {
  const { rows, columns } = view.matrix;
  const maxCount = Math.max(1, ...rows.flatMap(({ cells }) => cells.filter((cell) => !cell.is_diagonal).map((cell) => cell.count)));
  const compactFormat = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 0 });
  const createHeader = (scope, { name, short_name: shortName }) => createElement("th", { scope, title: name }, createElement("span", {}, shortName));
  const createCell = (row, { count, is_diagonal: isDiagonal, pair_index: pairIndex }, column) => {
    const [pair, text] = [view.pairs[pairIndex], count ? compactFormat.format(count) : ""];
    const title = `${row.name} → ${column.name}: ${formatCount(count)} in the joint, ${formatCount(pair?.suspects.length ?? 0)} suspects`;
    const properties = { title, className: isDiagonal ? "diagonal" : "", style: `--intensity: ${Math.min(1, count / maxCount) ** 0.75}` };
    if (!pair?.suspects.length) return createElement("td", properties, text);
    const button = createPairButton(pair, { tabIndex: -1 }, text || "·"); // the list of pairs is the keyboard equivalent
    pairButtons.matrix.push([pair, button]);
    return createElement("td", properties, button);
  };
  const bodyRows = rows.map((row) => createElement("tr", {}, createHeader("row", row), ...row.cells.map((cell, index) => createCell(row, cell, columns[index]))));
  const headerRow = createElement("tr", {}, createElement("th"), ...columns.map((column) => createHeader("col", column)));
  $("matrix").classList.toggle("vertical-headers", columns.length * Math.max(...columns.map((column) => column.short_name.length)) > MAX_HEADER_ROW_LENGTH);
  $("matrix").style.setProperty("--column-count", columns.length);
  $("matrix").replaceChildren(headerRow, ...bodyRows);
}

function createPairList() {
  const query = $("pair-search").value.trim().toLowerCase();
  const matches = pairsBySize.filter(({ title }) => title.toLowerCase().includes(query));
  const createButton = (pair) => createPairButton(pair, {}, createElement("span", {}, pair.title), createElement("small"));
  pairButtons.list = matches.slice(0, MAX_LISTED_PAIRS).map((pair) => [pair, createButton(pair)]);
  const hiddenCount = matches.length - pairButtons.list.length;
  const hint = hiddenCount ? `${formatCount(hiddenCount)} smaller pairs: find them by class.` : matches.length ? "" : "No pair matches.";
  $("pairs").replaceChildren(...pairButtons.list.map(([, button]) => button), createElement("p", { className: "hint" }, hint));
}

function renderSidebar() {
  for (const [pair, button] of [...pairButtons.matrix, ...pairButtons.list]) {
    const [decidedCount, counter] = [countDecided(pair.suspects), button.querySelector("small")];
    const isFinished = decidedCount === pair.suspects.length;
    const text = `${isFinished ? "✓ " : ""}${formatCount(decidedCount)} / ${formatCount(pair.suspects.length)}`;
    button.classList.toggle("finished", isFinished);
    button.ariaPressed = pair === selection.pair;
    if (counter && counter.textContent !== text) counter.textContent = text;
  }
}
