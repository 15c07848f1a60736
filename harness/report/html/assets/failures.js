// Each failure with its cause, its source line and its log.

const FAILURES_A_PAGE = 20;
const CASES_NAMED = 4;

/** The rows of one solution that say the same thing, as a compile error does for every case. */
function groupFailures(rows) {
  const groups = new Map();
  for (const row of rows.filter((each) => each.explain)) {
    const key = JSON.stringify([row.problem, row.solution, row.status, row.message, row.line]);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(row);
  }
  return [...groups.values()];
}

function excerpt(row) {
  const lines = row.excerpt.map(([number, text]) =>
    element(number === row.line ? "mark" : "span", {}, span("number", String(number)), text),
  );
  return element("pre", { className: "source" }, ...lines);
}

/** What went wrong and where. */
function cause(row) {
  const log = row.log_url ? element("a", { href: row.log_url }, row.log) : row.log;
  const place = row.file && `${row.file}${row.line ? `:${row.line}` : ""}`;
  const lost = row.line && !row.excerpt && " (not shown: the file has changed or is gone)";
  return [
    row.message && element("pre", { className: "message" }, row.message),
    place && element("p", { className: "dim path" }, place, lost),
    row.excerpt && excerpt(row),
    log && element("p", { className: "dim path" }, "log: ", log),
  ];
}

function failureCard(rows) {
  const [row] = rows;
  const more = rows.length > CASES_NAMED ? ` and ${grouped(rows.length - CASES_NAMED)} more` : "";
  const cases = rows.slice(0, CASES_NAMED).map((each) => each.case).join(", ") + more;
  const detail = [row.reason, row.phase && `phase ${row.phase}`, row.role === "baseline" && "baseline", `case ${cases}`];
  const title = element("h3", {}, `${row.problem}/${row.solution} `, statusBadge(row));
  const subtitle = element("p", { className: "dim" }, detail.filter(Boolean).join(" · "));
  return element("article", { className: "card" }, title, subtitle, ...cause(row));
}

/** Returns the function that shows the failures among the rows that match the filters. */
function makeFailures(all) {
  const total = groupFailures(all).length;
  const pager = new Pager(document.getElementById("failure-pager"), FAILURES_A_PAGE, (page) =>
    document.getElementById("failure-list").replaceChildren(...page.map(failureCard)),
  );
  return (rows) => {
    const groups = groupFailures(rows);
    const hidden = total - groups.length;
    const note = hidden ? `The table's filters hide ${grouped(hidden)} of ${grouped(total)}.` : "";
    document.getElementById("failure-note").textContent = total ? note : "None.";
    pager.show(groups, groups.length > FAILURES_A_PAGE ? grouped(groups.length) : "");
  };
}
