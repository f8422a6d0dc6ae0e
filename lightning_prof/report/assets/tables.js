"use strict";
// Search in each long table, and sorting in those that allow it.
const FEW_ROWS = 8;

function sortable(table) {
  const headings = [...table.tHead.rows[0].cells], body = table.tBodies[0];
  const byName = new Intl.Collator(undefined, { numeric: true }).compare;
  headings.forEach((heading, column) => (heading.firstChild.onclick = () => {
    const first = column ? "descending" : "ascending", second = column ? "ascending" : "descending";
    const order = heading.ariaSort === first ? second : first;
    const compare = ({ cells: a }, { cells: b }) =>
      column ? a[column].dataset.value - b[column].dataset.value : byName(a[0].textContent, b[0].textContent);
    for (const other of headings) other.removeAttribute("aria-sort");
    heading.ariaSort = order;
    body.append(...[...body.rows].sort((a, b) => (order === "ascending" ? compare(a, b) : compare(b, a))));
  }));
}

function searchable(table) {
  const rows = [...table.tBodies[0].rows];
  if (rows.length <= FEW_ROWS) return;
  const [controls, field, count] = ["div", "input", "output"].map((tag) => document.createElement(tag));
  Object.assign(field, { type: "search", placeholder: "Search", ariaLabel: "Search this table", autocomplete: "off" });
  controls.className = "controls";
  count.className = "muted";
  controls.append(field, count);
  table.parentNode.before(controls);
  field.oninput = () => {
    for (const row of rows) row.hidden = !row.cells[0].textContent.toLowerCase().includes(field.value.trim().toLowerCase());
    count.value = `${field.value ? `${rows.filter((row) => !row.hidden).length} of ` : ""}${rows.length} rows`;
  };
  field.oninput();
}

function equipTables(parent) {
  parent.querySelectorAll(".sortable").forEach(sortable);
  parent.querySelectorAll(".named").forEach(searchable);
}

equipTables(document);
