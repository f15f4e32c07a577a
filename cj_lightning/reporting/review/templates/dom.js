// DOM and formatting helpers. User data is inserted only as text nodes.
const $ = (id) => document.getElementById(id);
const formatCount = (count) => Math.round(count).toLocaleString("en");
const formatPercent = (fraction, digits = 1) => `${(100 * fraction).toFixed(digits)}%`;
const clampIndex = (index, list) => Math.max(0, Math.min(index, list.length - 1));
const sumOver = (items, getValue) => items.reduce((sum, item, index) => sum + getValue(item, index), 0);
const isDisplayed = (element) => element.getClientRects().length > 0;

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// True if the element's center is in the viewport, which pinch zoom may make smaller than the window.
function isOnScreen(element) {
  const { left, top, width, height } = element.getBoundingClientRect();
  const [x, y] = [left + width / 2 - visualViewport.offsetLeft, top + height / 2 - visualViewport.offsetTop];
  return height > 0 && x >= 0 && y >= 0 && x <= visualViewport.width && y <= visualViewport.height;
}

// The status line, which screen readers announce.
function showMessage(text) {
  Object.assign($("message"), { textContent: text, title: text });
}
