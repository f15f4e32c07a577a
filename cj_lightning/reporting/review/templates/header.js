// The header's figures, the notices and the toolbar.
const RECENT_COUNT = 50; // suspects behind the hit rate, and ahead of the expected yield

function renderProgress() {
  const isMeasuring = selection.mode === "measure";
  const suspects = isMeasuring ? selection.suspects : queue.suspects;
  const [decidedCount, foreignCount] = [countDecided(suspects), getForeignRecords().length];
  const hasDecisions = getRecords().length > foreignCount;
  const saveStatus = !hasDecisions ? "" : store.get("downloadRequested") ? " · download requested" : " · not downloaded";
  $("progress-text").textContent = `${formatCount(decidedCount)} of ${formatCount(suspects.length)} ${isMeasuring ? "measured" : "reviewed"}${saveStatus}`;
  Object.assign($("progress-bar"), { max: suspects.length || 1, value: decidedCount });
  $("storage-warning").hidden = store.isPersistent;
  $("foreign").hidden = !foreignCount;
  $("foreign-count").textContent = formatCount(foreignCount);
}

function renderToolbar() {
  document.body.dataset.mode = selection.mode;
  for (const button of $("modes").children) button.ariaPressed = button.dataset.mode === selection.mode;
  $("clear-filter").hidden = !selection.pair && !hasSearchFilter();
  $("clear-filter-text").textContent = selection.pair?.title ?? "Clear filter";
}

function renderEstimate() {
  if (!view.estimate) return;
  const { rate, interval, remainingCount, getProbability } = computeEstimate();
  const nextSuspects = selection.suspects.filter((suspect) => !isDecided(suspect)).slice(0, RECENT_COUNT);
  const decisions = queue.suspects.map((suspect) => ({ suspect, record: getRecord(suspect) })).filter(({ record }) => record);
  const recent = decisions.sort((a, b) => a.record.time - b.record.time).slice(-RECENT_COUNT).map(({ suspect }) => suspect);
  const texts = {
    "noise-rate": formatPercent(rate),
    "noise-interval": interval.map((bound) => formatPercent(bound)).join(" to "),
    "remaining-errors": formatCount(remainingCount),
    "hit-rate": recent.length ? formatPercent(sumOver(recent, (suspect) => getAction(suspect) !== "keep") / recent.length, 0) : "–",
    "hit-rate-caption": recent.length ? `hits in last ${recent.length}` : "hit rate",
    "expected-yield": nextSuspects.length ? formatCount(sumOver(nextSuspects, getProbability)) : "–",
    "yield-caption": `expected in next ${nextSuspects.length || RECENT_COUNT}`,
  };
  for (const [id, text] of Object.entries(texts)) $(id).textContent = text;
  const axisEnd = 1.05 * Math.max(interval[1], queue.noise_rate_interval[1]);
  for (const [id, [low, high]] of [["first-interval", queue.noise_rate_interval], ["current-interval", interval]]) {
    Object.assign($(id).style, { left: formatPercent(low / axisEnd), width: formatPercent((high - low) / axisEnd) });
  }
}
