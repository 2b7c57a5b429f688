const details = document.getElementById("details");
let chosen = null;

// Where a step is drawn: itself, or the summary of the outermost fold that hides it.
function shown(step) {
  let place = step;
  for (let fold = step.closest("details"); fold; fold = fold.parentElement.closest("details")) {
    if (!fold.open) place = fold.firstElementChild;
  }
  return place;
}

// What leaves a branch or loop is drawn as coming from its box.
function exit(source, reader) {
  let place = source;
  for (let box = source; (box = box.parentElement.closest(".branch, .loop")) && !box.contains(reader); ) place = box;
  return shown(place);
}

function edge(from, to, frame) {
  const [a, b] = [from, to].map((element) => element.getBoundingClientRect());
  const left = Math.max(a.left, b.left), right = Math.min(a.right, b.right), gap = b.top - a.bottom;
  if (gap >= 0 && gap < 44 && left < right) {
    return `M${(left + right) / 2 - frame.left} ${a.bottom - frame.top} v${gap} m-3 -5 l3 5 l3 -5`;
  }
  const [x1, y1, x2, y2] = [a, b].flatMap((box) => [box.left - frame.left, box.top + 12 - frame.top]);
  const bend = Math.min(x1, x2) - Math.min(64, 12 + 2 * Math.sqrt(Math.abs(y2 - y1)));
  return `M${x1} ${y1} C${bend} ${y1} ${bend} ${y2} ${x2} ${y2} m-5 -3 l5 3 l-5 3`;
}

function draw() {
  for (const graph of document.querySelectorAll(".graph")) {
    const frame = graph.getBoundingClientRect(), canvas = graph.querySelector("svg"), paths = new Map();
    for (const step of graph.querySelectorAll(".step")) {
      for (const number of step.dataset.after.split(" ").filter(Boolean)) {
        const source = document.getElementById(`step-${graph.dataset.graph}-${number}`);
        const [from, to] = [exit(source, step), shown(step)];
        if (from === to) continue;
        const shape = edge(from, to, frame);
        paths.set(shape, paths.get(shape) || source === chosen || step === chosen);
      }
    }
    canvas.replaceChildren();
    for (const [shape, lit] of paths) {
      const path = canvas.appendChild(document.createElementNS(canvas.namespaceURI, "path"));
      path.setAttribute("d", shape);
      path.classList.toggle("lit", lit);
    }
  }
}

document.addEventListener("click", (event) => {
  const step = event.target.closest(".step");
  if (!step) return;
  chosen?.classList.remove("chosen");
  (chosen = step).classList.add("chosen");
  const about = document.getElementById(`about-${step.id}`);
  const kernels = about.dataset.kernels.split(" ").filter(Boolean).map((id) => document.getElementById(id));
  details.replaceChildren(...[about, ...kernels].map((template) => template.content.cloneNode(true)));
  details.scrollTop = 0;
  draw();
});

// Resizing, and opening a fold, both change a graph's size.
const observer = new ResizeObserver(draw);
document.querySelectorAll(".graph").forEach((graph) => observer.observe(graph));
