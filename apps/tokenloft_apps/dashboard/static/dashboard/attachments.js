// The images that go with the playground's next message. They can be chosen, pasted or dropped.

function asDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
    reader.readAsDataURL(file);
  });
}

export function thumbnail({ name, url }) {
  return Object.assign(document.createElement("img"), { src: url, alt: name, title: name, className: "thumbnail" });
}

export class Attachments {
  images = []; // each is { name, url }
  reading = Promise.resolve(); // settles when every file that was given so far has been read

  constructor(form, onChange) {
    this.input = form.elements.images;
    [this.tray, this.problem] = ["attached", "image-problem"].map((id) => document.getElementById(id));
    this.onChange = onChange;
    const accept = (files) => (this.reading = this.reading.then(() => this.add(files)));
    form.elements.attach.onclick = () => this.input.click();
    this.input.hasChangeListener = true; // without this mark, Unfold writes the file's name into the nearest text field
    this.input.onchange = () => {
      accept([...this.input.files]);
      this.input.value = "";
    };
    form.ondragover = (event) => {
      if (event.dataTransfer.types.includes("Files")) event.preventDefault();
    };
    form.ondrop = form.onpaste = (event) => {
      const data = event.dataTransfer ?? event.clipboardData;
      // Office programs copy text together with a picture of it, and the text is what is meant.
      if (!data.files.length || (event.type === "paste" && data.getData("text/plain"))) return;
      event.preventDefault();
      accept([...data.files]);
    };
  }

  async add(files) {
    const problems = [];
    for (const file of files) {
      const problem = await this.addOne(file).catch(() => "cannot be read as a PNG, JPEG, WebP or GIF image");
      if (problem) problems.push(`${file.name} ${problem}.`);
    }
    this.show(this.images, problems.join(" "));
  }

  // Returns what is wrong with the file, if anything is.
  async addOne(file) {
    const [mostBytes, most] = [Number(this.input.dataset.imageBytes), Number(this.input.dataset.mostImages)];
    if (!this.input.accept.split(",").includes(file.type)) return "is not a PNG, JPEG, WebP or GIF image";
    if (file.size > mostBytes) return `has ${file.size.toLocaleString("en")} bytes, and the limit is ${mostBytes.toLocaleString("en")}`;
    if (this.images.length >= most) return `is left out, since a request takes at most ${most} images`;
    const image = { name: file.name, url: await asDataUrl(file) };
    await thumbnail(image).decode();
    this.images.push(image);
  }

  take() {
    const taken = this.images;
    this.show([]);
    return taken;
  }

  show(images, problem = "") {
    this.images = images;
    const buttons = images.map((image) => {
      const button = Object.assign(document.createElement("button"), { type: "button", ariaLabel: `Remove ${image.name}` });
      button.onclick = () => this.show(this.images.filter((each) => each !== image));
      button.append(thumbnail(image));
      return button;
    });
    this.tray.replaceChildren(...buttons);
    Object.assign(this.problem, { textContent: problem, hidden: !problem });
    this.onChange();
  }
}
