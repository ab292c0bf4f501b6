// Requests to the daemon, and the one way in which the page makes elements.

const keyForm = document.getElementById("key-form");

keyForm.addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", document.getElementById("key").value.trim());
});

/** Resolves to a response with status 200, and otherwise throws the daemon's message. */
export async function request(route, body, signal) {
  const key = sessionStorage.getItem("key");
  const response = await fetch(route, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
    body: body && JSON.stringify(body),
    signal,
  });
  keyForm.hidden = response.status !== 401;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

/** Yields the chunks of a stream of Chat Completions. */
export async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (unread + piece.value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection ended before the answer did.");
}

/** A string among the children becomes a text node, never markup. */
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}
