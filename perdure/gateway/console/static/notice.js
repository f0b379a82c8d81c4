// A line that shows for a while at the top of the page, and is read out.

const NOTICE_MS = 8000;

let timer;

export function say(text) {
  const notice = document.getElementById("notice");
  notice.textContent = text;
  clearTimeout(timer);
  timer = setTimeout(() => notice.replaceChildren(), NOTICE_MS);
}
