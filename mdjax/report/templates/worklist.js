// A row's keys are its id, rank, diagnosis, two probabilities and groups. A key that is unknown is null.
const ID = 0, GROUPS = 5, FIRST_PROBABILITY = 3;
const body = document.querySelector("tbody"), dialog = document.querySelector("dialog"), form = document.forms[0];
const headings = [...document.querySelectorAll("thead th")], collator = new Intl.Collator([], { numeric: true });
let rows = [...body.rows].map(row => ({ keys: JSON.parse(row.dataset.keys), html: row.outerHTML }));
let selectedRows = rows, start = 0;

async function loadLaterRows() {
  const encoded = document.querySelector("#later-rows").textContent;
  if (!encoded) return;
  const text = atob(encoded), bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const laterRows = await new Response(stream).json();
  // The template's JSON escapes apostrophes, so the first two delimit the keys.
  selectedRows = rows = rows.concat(laterRows.map(html => ({ keys: JSON.parse(html.split("'", 2)[1]), html })));
}

function showRows(first = start, count = ROWS_PER_PAGE) {
  const shownRows = selectedRows.slice(first, first + count), format = number => number.toLocaleString("en");
  body.innerHTML = shownRows.map(row => row.html).join("");
  const range = shownRows.length ? `Rows ${format(first + 1)} to ${format(first + shownRows.length)}` : "No rows";
  const filter = selectedRows.length < rows.length ? ` that match, among ${format(rows.length)}` : "";
  for (const pager of document.querySelectorAll(".pager")) {
    const [previous, next] = pager.querySelectorAll("button");
    pager.hidden = shownRows.length === rows.length;
    pager.querySelector("output").value = `${range} of ${format(selectedRows.length)}${filter}`;
    previous.disabled = first === 0;
    next.disabled = first + count >= selectedRows.length;
  }
}

function selectRows() {
  const heading = headings.find(heading => heading.ariaSort), sign = heading.ariaSort === "ascending" ? 1 : -1;
  const index = Number(heading.dataset.key), group = form.group.value, query = form.query.value.trim().toLowerCase();
  const compareKeys = (a, b) => a === null || b === null
    ? (a === null) - (b === null)
    : sign * (typeof a === "string" ? collator.compare(a, b) : a - b);
  selectedRows = rows
    .filter(({ keys }) => (!group || keys[GROUPS].includes(group)) && keys[ID].toLowerCase().includes(query))
    .sort((a, b) => compareKeys(a.keys[index], b.keys[index]));
  showRows(start = 0);
}

function sortByHeading(heading) {
  const isAscending = heading.ariaSort ? heading.ariaSort === "descending" : heading.dataset.key < FIRST_PROBABILITY;
  for (const other of headings) other.ariaSort = null;
  heading.ariaSort = isAscending ? "ascending" : "descending";
  selectRows();
}

function changePage(step) {
  start = Math.max(0, start + step * ROWS_PER_PAGE);
  showRows();
  form.scrollIntoView();
}

function enlargeThumbnail(button) {
  const image = button.querySelector("img");
  dialog.style.setProperty("--aspect", image.naturalWidth / image.naturalHeight);
  dialog.querySelector(".stack").replaceChildren(...button.cloneNode(true).children);
  dialog.querySelector(".name").textContent = button.closest("tr").querySelector(".name").textContent;
  dialog.showModal();
}

const loaded = loadLaterRows();
for (const heading of headings) {
  heading.addEventListener("click", () => loaded.then(() => sortByHeading(heading)));
  heading.addEventListener("keydown", event => event.key === "Enter" && heading.click());
}
for (const button of document.querySelectorAll("[data-step]")) {
  button.addEventListener("click", () => loaded.then(() => changePage(Number(button.dataset.step))));
}
for (const field of [form.group, form.query]) field.addEventListener("input", () => loaded.then(selectRows));
form.addEventListener("submit", event => event.preventDefault());
body.addEventListener("click", event => {
  const button = event.target.closest("button.stack");
  if (button) enlargeThumbnail(button);
});
// A printout has the rows of many pages. Until the later rows are loaded, it keeps the first page and its count.
loaded.then(() => {
  addEventListener("beforeprint", () => showRows(start - start % ROWS_PER_PRINT, ROWS_PER_PRINT));
  addEventListener("afterprint", () => showRows());
  document.body.dataset.loaded = "";
});
