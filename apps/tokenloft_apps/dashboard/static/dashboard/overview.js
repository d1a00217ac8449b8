// Draws the overview's charts with the Chart.js that Unfold ships.

const COLOURS = ["#14a3a6", "#f59e0b", "#6366f1", "#ec4899", "#84cc16", "#94a3b8"];
const QUANTILE_COLOURS = ["#0ea5e9", "#a855f7"]; // the median and p95, as .quantiles in dashboard.css shows them
const INK = "#8892a0"; // readable on both themes
const DAY = 86400;

const number = (options) => new Intl.NumberFormat("en", options).format;
const count = number({ notation: "compact", maximumFractionDigits: 1 });
const cents = number({ style: "currency", currency: "USD" });
const fractions = number({ style: "currency", currency: "USD", maximumSignificantDigits: 2 });
const dollars = (amount) => (amount < 0.1 ? fractions : cents)(amount);
const time = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${count(ms / 1000)} s`);
const MEASURES = {
  tokens: { type: "bar", tick: count, exact: number() },
  requests: { type: "bar", tick: count, exact: number() },
  errors: { type: "bar", tick: count, exact: number() },
  refused: { type: "bar", tick: count, exact: number() },
  cost: { type: "bar", tick: dollars, exact: dollars },
  first_token: { type: "line", tick: time, exact: time },
  duration: { type: "line", tick: time, exact: time },
};

function draw(canvas, { buckets, width, series, latency }) {
  const measure = canvas.dataset.measure;
  const { type, tick, exact } = MEASURES[measure];
  const stacked = type === "bar";
  const day = { month: "short", day: "numeric" };
  const clock = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
  const spell = (second, parts) => new Date(second * 1000).toLocaleString("en", { timeZone: "UTC", ...parts });
  const axisParts = width === DAY ? day : buckets.length * width > DAY ? { ...day, ...clock } : clock;
  const colours = stacked ? COLOURS : QUANTILE_COLOURS;
  const datasets = (stacked ? series : latency).map((each, index) => ({
    label: each.name,
    data: each[measure],
    backgroundColor: colours[index],
    borderColor: colours[index],
    borderWidth: stacked ? 0 : 1.5,
    pointRadius: 1.5,
    maxBarThickness: 40,
  }));
  new Chart(canvas, {
    type,
    data: { labels: buckets.map((second) => spell(second, axisParts)), datasets },
    options: {
      animation: false,
      maintainAspectRatio: false,
      interaction: { mode: "index", intersect: false },
      plugins: {
        legend: { display: false },
        tooltip: {
          filter: (item) => item.raw,
          callbacks: {
            title: ([item]) => item && `${spell(buckets[item.dataIndex], width === DAY ? day : { ...day, ...clock })} UTC`,
            label: (item) => `${item.dataset.label}: ${exact(item.raw)}`,
          },
        },
      },
      scales: {
        x: { stacked, grid: { display: false }, border: { color: `${INK}55` }, ticks: { color: INK, maxRotation: 0, maxTicksLimit: 6, autoSkipPadding: 12 } },
        y: {
          stacked,
          beginAtZero: true,
          grid: { color: `${INK}22` },
          border: { display: false },
          ticks: { color: INK, maxTicksLimit: 4, precision: measure === "cost" ? undefined : 0, callback: (value) => tick(value) },
        },
      },
    },
  });
}

const source = document.getElementById("chart-data");
if (source) {
  const data = JSON.parse(source.textContent);
  await document.fonts.load("11px Inter");
  Object.assign(Chart.defaults.font, { family: "Inter, sans-serif", size: 11 });
  for (const canvas of document.querySelectorAll("canvas[data-measure]")) draw(canvas, data);
  data.series.forEach(({ name }, index) => {
    const item = Object.assign(document.createElement("li"), { textContent: name, title: name });
    item.style.setProperty("--tone", COLOURS[index]);
    document.getElementById("legend").append(item);
  });
}
