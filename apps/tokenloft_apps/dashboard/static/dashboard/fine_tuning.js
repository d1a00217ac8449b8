// Draws a fine-tuning job's loss with the Chart.js that Unfold ships, and again whenever live.js brings new points.

const INK = "#8892a0"; // readable on both themes
const CURVES = {
  train_loss: { label: "Training", colour: "#14a3a6", pointRadius: 0 },
  valid_loss: { label: "Validation, first batch", colour: "#f59e0b", pointRadius: 1.5 },
  full_valid_loss: { label: "Validation, whole file", colour: "#6366f1", pointRadius: 4 },
};

const canvas = document.getElementById("loss");
const source = document.getElementById("curves");

function newChart() {
  const axis = { grid: { color: `${INK}22` }, border: { display: false } };
  const datasets = Object.values(CURVES).map(({ label, colour, pointRadius }) => (
    { label, data: [], borderColor: colour, backgroundColor: colour, borderWidth: 1.5, pointRadius }
  ));
  return new Chart(canvas, {
    type: "line",
    data: { datasets },
    options: {
      animation: false,
      maintainAspectRatio: false,
      interaction: { mode: "nearest", intersect: false },
      plugins: {
        legend: { labels: { color: INK, boxWidth: 8, boxHeight: 8, filter: (item) => datasets[item.datasetIndex].data.length } },
        tooltip: { callbacks: { title: ([item]) => `Step ${item.raw.x}` } },
      },
      scales: {
        x: { ...axis, type: "linear", min: 0, title: { display: true, text: "Step", color: INK }, ticks: { color: INK, precision: 0 } },
        y: { ...axis, beginAtZero: true, ticks: { color: INK, maxTicksLimit: 6 } },
      },
    },
  });
}

function draw(chart) {
  const { total_steps: totalSteps, curves } = JSON.parse(source.textContent);
  Object.keys(CURVES).forEach((metric, index) => {
    chart.data.datasets[index].data = curves[metric].map(([x, y]) => ({ x, y }));
  });
  chart.options.scales.x.max = totalSteps || undefined;
  chart.update();
  const [step, loss] = curves.train_loss.at(-1) ?? [];
  document.getElementById("last-loss").textContent = step ? `${loss} at step ${step}` : "No steps yet";
}

await document.fonts.load("11px Inter");
Object.assign(Chart.defaults.font, { family: "Inter, sans-serif", size: 11 });
const chart = newChart();
draw(chart);
new MutationObserver(() => draw(chart)).observe(source, { childList: true, subtree: true });
