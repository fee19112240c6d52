// What a person does in the console, in order. tests/integration/console.rs starts the server, and runs this in a
// clone of its repository.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { readFileSync, writeFileSync } from "node:fs";
import axe from "axe-core";
import { setting, withPage } from "./browser.js";

/** @typedef {import("./browser.js").Page} Page */

const project = setting("TOWPATH_TEST_PROJECT");
const home = `/p/${project}`;
const MARKUP = "<img src=x><b>bold</b>";

/**
 * @param {string} program
 * @param {string[]} words
 */
const run = (program, ...words) => execFileSync(program, words, { encoding: "utf8" });

/** @param {string} stage */
const liveIn = (stage) => run("kubectl", "-n", `${project}-${stage}`, "get", "configmap/web", "-o", "jsonpath={.data.value}");

/**
 * @param {string} path In `.keptn`.
 * @param {(text: string) => string} change
 */
function push(path, change) {
  run("git", "pull", "-q", "--rebase");
  writeFileSync(`.keptn/${path}`, change(readFileSync(`.keptn/${path}`, "utf8")));
  run("git", "commit", "-qam", `Change ${MARKUP}`);
  run("git", "push", "-q");
}

/** @param {string} version */
function publish(version) {
  push("services/web/manifests/objects.yaml", (text) => text.replace(/value: [^\n}]*/, `value: "${version}"`));
  run("git", "tag", `web-${version}`);
  run("git", "push", "-q", "origin", `web-${version}`);
}

/**
 * The page has no serious violation in either theme, fits a phone, and has not taken anyone's text for markup.
 * @param {Page} page
 */
async function audit(page) {
  await page.evaluate(axe.source);
  for (const [colorScheme, width] of /** @type {const} */ ([["dark", 390], ["light", 1280]])) {
    await page.emulateMedia({ colorScheme });
    await page.setViewportSize({ width, height: 720 });
    /** @type {import("axe-core").AxeResults} */
    const { violations } = await page.evaluate("axe.run({ resultTypes: ['violations'] })");
    const serious = violations.filter(({ impact }) => impact === "serious" || impact === "critical");
    assert.deepEqual(serious.map(({ id, nodes }) => `${id}: ${nodes[0].html}`), [], `${page.url()}, ${colorScheme}`);
    assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth), `${page.url()} is too wide`);
  }
  assert.equal(await page.locator("img[src=x]").count(), 0);
}

/** @param {Page} page */
async function signsIn(page) {
  await page.goto(`${home}?stage=dev`);
  await page.getByLabel("Token").fill("wrong");
  await page.getByLabel("Your name").fill(MARKUP);
  await page.keyboard.press("Enter");
  await page.getByText("does not know that token").waitFor();
  await audit(page);
  await page.getByLabel("Token").fill(setting("TOWPATH_TOKEN"));
  await page.keyboard.press("Enter");
  await page.waitForURL(`**${home}?stage=dev`);
  await page.getByText(`${MARKUP} (admin)`).waitFor();
  assert.equal(await page.evaluate(() => document.cookie), "");
}

/** @param {Page} page */
async function watchesADeliveryArrive(page) {
  await page.goto(home);
  await page.setViewportSize({ width: 1280, height: 300 });
  const search = page.getByRole("searchbox");
  await page.keyboard.press("/");
  await page.keyboard.type("nothing");
  await page.getByText("No service matches").waitFor();
  await search.fill("we");
  await page.getByRole("link", { name: "web", exact: true }).scrollIntoViewIfNeeded();
  assert.ok(page.url().endsWith("?search=we"));

  publish("1.0.0");
  await page.getByText("1.0.0 needs approval").waitFor();
  await page.keyboard.type("b");
  assert.equal(await search.inputValue(), "web");
  assert.ok(await page.evaluate(() => scrollY > 0), "the page has lost its place");
  await audit(page);
}

/**
 * By keyboard alone.
 * @param {Page} page
 * @param {string} version
 * @param {string} foreseen
 */
async function approves(page, version, foreseen) {
  await page.getByRole("link", { name: `Approve web ${version}` }).press("Enter");
  const dialog = page.getByRole("dialog");
  await dialog.getByText(foreseen).waitFor();
  await dialog.getByLabel("Reason").fill(MARKUP);
  await page.keyboard.press("Enter");
  await page.getByText("Approved.").waitFor();
  await page.locator("td[data-label=production]", { hasText: new RegExp(`^\\s*${version}\\s+Healthy\\s*$`) }).waitFor();
  assert.equal(liveIn("production"), version);
}

/** @param {Page} page */
async function rollsBack(page) {
  await page.getByRole("link", { name: "web", exact: true }).click();
  await page.getByRole("link", { name: "Roll back in production" }).waitFor();
  await audit(page);
  await page.getByRole("link", { name: "Roll back in production" }).click();
  await page.getByRole("dialog").getByText("+  value: 1.0.0").waitFor();
  assert.equal(liveIn("production"), "1.1.0");
  await audit(page);
  await page.getByRole("button", { name: "Roll back" }).click();
  await page.getByRole("heading", { name: "Rolled back" }).waitFor();
  assert.equal(liveIn("production"), "1.0.0");
}

/** @param {Page} page */
async function readsThePast(page) {
  await page.goto(`${home}/history?stage=dev`);
  await audit(page);
  await page.getByRole("link", { name: "web 1.1.0" }).click();
  await page.getByRole("img", { name: "errors by version: 1.0.0 1, 1.1.0 1" }).waitFor();
  await page.getByText(`by ${MARKUP} (admin): ${MARKUP}`).waitFor();
  await audit(page);
  await page.getByRole("definition").getByRole("link").click();
  await page.getByRole("heading", { name: `Change ${MARKUP}` }).waitFor();
  for (const path of ["services/web?tab=objects", "services/web?tab=compare", "infrastructure"]) {
    assert.equal((await page.goto(`${home}/${path}`))?.status(), 200);
    await audit(page);
  }
}

/** @param {Page} page */
async function addsAStage(page) {
  await page.goto(`${home}/shipyard`);
  await page.getByLabel("Name", { exact: true }).fill("chaos");
  await page.getByLabel("Copy config").selectOption("dev");
  await page.getByRole("button", { name: "Preview the new stage" }).click();
  await page.getByRole("group", { name: "after this change" }).getByText("chaos", { exact: true }).waitFor();
  await page.getByText(`ConfigMap ${project}-chaos/web`).waitFor();
  await audit(page);
  await page.getByRole("button", { name: "Commit" }).click();
  await page.getByRole("link", { name: "Board" }).click();
  await page.locator("td[data-label=chaos]", { hasText: "Healthy" }).waitFor();
  assert.equal(liveIn("chaos"), "1.1.0");
}

/** @param {Page} page */
async function overwritesNobody(page) {
  await page.goto(`${home}/shipyard`);
  const editor = page.getByLabel("shipyard.yaml");
  const mine = `${await editor.inputValue()}# Mine.\n`;
  await editor.fill(mine);
  await page.getByRole("link", { name: "Board" }).click();
  await page.waitForURL(`**${home}`);
  push("shipyard.yaml", (text) => `${text}# Theirs.\n`);
  // Once the board names their commit, Back fetches a page of their revision.
  await page.getByRole("link", { name: run("git", "rev-parse", "HEAD").slice(0, 8) }).waitFor();
  await page.goBack();
  await page.getByText("Someone has changed the shipyard").waitFor();
  assert.equal(await editor.inputValue(), mine);
  await page.getByRole("button", { name: "Preview the edit" }).click();
  await page.getByText("nothing was saved").waitFor();
  assert.equal(await editor.inputValue(), mine);
  await audit(page);
  await editor.fill(`${mine}# Typed since.\n`);
  await page.getByRole("button", { name: "with theirs" }).click();
  await page.getByText("You both changed the same lines").waitFor();
  await audit(page);
  await editor.fill((await editor.inputValue()).replace(/^[<=>]{7}.*\n/gm, ""));
  await page.getByRole("button", { name: "Preview the edit" }).click();
  await page.getByText("+# Typed since.").waitFor();
  assert.equal(await page.getByText("-# Theirs.").count(), 0);
}

/** @param {Page} page */
async function keepsThePageWhenRefused(page) {
  await page.goto(home);
  await page.evaluate(() => history.replaceState(null, "", "?page=x"));
  await page.getByText("The server refuses an update").waitFor();
  await page.getByRole("searchbox").fill("web");
  await page.getByText("The server refuses an update").waitFor({ state: "detached" });
}

/** @param {Page} page */
async function isToldOfALostConnection(page) {
  await page.goto(home);
  await page.context().setOffline(true);
  await page.getByText("The connection to the server is lost").waitFor();
  await page.context().setOffline(false);
  await page.getByText("The connection to the server is lost").waitFor({ state: "detached" });
}

await withPage({ reducedMotion: "reduce" }, async (page) => {
  /** @type {string[]} */
  const faults = [];
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("request", (request) => request.url().startsWith(setting("TOWPATH_SERVER")) || faults.push(request.url()));
  page.on("console", (message) => message.text().includes("Content Security Policy") && faults.push(message.text()));
  try {
    await signsIn(page);
    await watchesADeliveryArrive(page);
    await approves(page, "1.0.0", "1 to create");
    publish("1.1.0");
    await approves(page, "1.1.0", "+  value: 1.1.0");
    await rollsBack(page);
    await readsThePast(page);
    await addsAStage(page);
    await overwritesNobody(page);
    await keepsThePageWhenRefused(page);
    await isToldOfALostConnection(page);
  } catch (error) {
    console.error(`${page.url()} says:\n${await page.locator("body").innerText()}`);
    throw error;
  }
  assert.deepEqual(faults, []);
  console.log("The journey passed.");
});
