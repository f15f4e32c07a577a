// The dialog that selects a class. No option is active until the user types or presses an arrow key.
const MAX_PICKER_OPTIONS = 100;
const picker = { labels: [], index: -1, onSelect: undefined };

function renderPicker(index) {
  const query = $("picker-search").value.trim().toLowerCase();
  const getMatchRank = (name) => [name === query, name.startsWith(query), name.includes(query)].indexOf(true);
  const candidates = view.value_names.map((name, label) => ({ label, rank: getMatchRank(name.toLowerCase()) }));
  const matches = candidates.filter(({ rank }) => rank >= 0).sort((a, b) => a.rank - b.rank);
  picker.labels = matches.slice(0, MAX_PICKER_OPTIONS).map(({ label }) => label);
  picker.index = index === undefined ? (query ? 0 : -1) : clampIndex(index, picker.labels);
  const createOption = (label, optionIndex) => {
    const properties = { tabIndex: -1, ariaPressed: optionIndex === picker.index, onclick: ({ detail }) => detail < 2 && selectClass(label) };
    return createElement("button", properties, view.value_names[label]);
  };
  $("picker-options").replaceChildren(...picker.labels.map(createOption));
  $("picker-options").children[picker.index]?.scrollIntoView({ block: "nearest" });
  const hiddenCount = matches.length - picker.labels.length;
  $("picker-message").textContent = !matches.length ? "No class matches." : hiddenCount ? `Type to search ${formatCount(hiddenCount)} more.` : "";
}

function openPicker(onSelect) {
  picker.onSelect = onSelect;
  $("picker-search").value = "";
  $("picker").showModal();
  renderPicker();
}

function closePicker() {
  $("picker-search").blur(); // otherwise it receives key events until the browser moves the focus
  $("picker").close();
}

function selectClass(label) {
  if (label === undefined) return;
  closePicker();
  createHandler(picker.onSelect)(label);
}

const PICKER_BINDINGS = new Map([
  ["enter", () => selectClass(picker.labels[picker.index])],
  ["escape", closePicker],
  ["arrowdown", () => renderPicker(picker.index + 1)],
  ["arrowup", () => renderPicker(picker.index - 1)],
]);
$("picker-search").oninput = () => renderPicker();
$("picker-cancel").onclick = closePicker;
