// Starts the page.

import { byId, element } from "./dom.js";
import { dotted } from "./format.js";
import { Gallery } from "./gallery.js";
import { job } from "./store.js";
import { Timeline } from "./timeline.js";

document.title = `${job.title} · Tandem`;
byId("title").textContent = job.title;
byId("about").textContent = byId("about").title = dotted(job.prompt, job.model);
byId("notes").append(...job.notes.map((note) => element("li", { dir: "auto" }, note)));

byId("find").hidden = !job.counts.lines;
byId("loading").hidden = job.counts.lines > 0;
if (job.counts.lines) await (job.hasWindows ? new Timeline() : new Gallery()).start();
else byId("loading").textContent = "This job has no lines yet.";
