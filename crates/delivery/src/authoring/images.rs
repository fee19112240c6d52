//! `--image NAME:TAG`: finds where a service's files name that image, and changes the tag there.

use std::str::FromStr;

use serde_json::Value;

use super::values;
use towpath_config::is_document;
use towpath_core::object::{Object, each_string};
use towpath_core::problem::{Problem, Result, Severity};
use towpath_core::wording::{list, suggest};
use towpath_core::yaml::{Editor, Step};
use towpath_engine::offline::Render;
use towpath_git::{Blob, Entry, Files};
use towpath_render::Rendered;

#[derive(Clone)]
pub struct Image {
    whole: String,
    name: String,
    tag: Option<String>,
    digest: Option<String>,
}

impl FromStr for Image {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self> {
        let image = Self::split(text);
        let is_plain =
            text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:@".contains(c)) && !text.ends_with([':', '@']);
        let is_whole = is_plain && !image.name.is_empty() && (image.tag.is_some() || image.digest.is_some());
        is_whole.then_some(image).ok_or_else(|| {
            Problem::new(format!("`{text}` is not an image with a tag")).hint("write NAME:TAG or NAME@DIGEST")
        })
    }
}

/// A value to set, or to remove.
type Change = (Vec<Step>, Option<String>);

impl Image {
    fn split(text: &str) -> Self {
        let (rest, digest) =
            text.split_once('@').map_or((text, None), |(rest, digest)| (rest, Some(digest.to_owned())));
        let (name, tag) = rest
            .rsplit_once(':')
            .filter(|(_, tag)| !tag.contains('/'))
            .map_or((rest, None), |(name, tag)| (name, Some(tag.to_owned())));
        Self { whole: text.to_owned(), name: name.to_owned(), tag, digest }
    }

    pub fn as_str(&self) -> &str {
        &self.whole
    }

    /// Whether the image is in every stage's render, since a layer may override what the service's files say.
    pub(super) fn check(&self, renders: &[Render]) -> Option<Problem> {
        let ending = self
            .digest
            .as_ref()
            .map_or_else(|| format!(":{}", self.tag.as_deref().unwrap_or("")), |digest| format!("@{digest}"));
        let has_it = |rendered: &Rendered| {
            let mut is_found = false;
            rendered.all().for_each(|object| {
                each_string(&object.value, &mut |text| {
                    is_found |= text.ends_with(&ending) || text.contains(&self.whole)
                })
            });
            is_found
        };
        let (with, without): (Vec<_>, Vec<_>) = renders
            .iter()
            .filter_map(|(placement, rendered)| Some((&placement.id.stage, has_it(rendered.as_ref().ok()?))))
            .partition(|(_, has_it)| *has_it);
        let stages: Vec<&String> = without.iter().map(|(stage, _)| *stage).collect();
        let severity = if with.is_empty() { Severity::Error } else { Severity::Warning };
        let problem = Problem::new(format!("{} would not run in {}", self.whole, list(&stages, 8)));
        (!stages.is_empty()).then(|| Problem {
            severity,
            ..problem.hint("a values.yaml, overlay or patch in base/ or stages/ names another tag; take that out")
        })
    }

    pub(super) fn apply(&self, files: &mut Files, service_folder: &str) -> Result<()> {
        let (mut has_matched, mut others, mut of_values) = (false, Vec::new(), Vec::new());
        for (path, entry) in files.iter_mut().filter(|(path, _)| is_document(path) && !path.contains("/templates/")) {
            let Entry::File(blob) = entry else { continue };
            let Ok(mut editor) = Editor::new(path, &blob.bytes) else {
                // Whatever else does not parse is for validation to report, if anything reads it.
                let is_definition = path.rsplit('/').nth(1) == Some("service");
                if let Some(edited) = self.set_in_template(&blob.bytes).filter(|_| is_definition) {
                    (*blob, has_matched) = (Blob::new(edited.as_bytes()), true);
                }
                continue;
            };
            let mut is_edited = false;
            for (index, document) in editor.documents().to_vec().iter().enumerate() {
                let mut changes = Vec::new();
                self.search(document, &mut Vec::new(), &mut changes, &mut others);
                editor.choose_document(index);
                for (place, value) in changes {
                    has_matched = true;
                    of_values.extend(
                        value.clone().filter(|_| path.contains("/values.y")).map(|value| (place.clone(), value)),
                    );
                    let before = editor.get(&place).cloned();
                    match value {
                        Some(value) => editor.set(&place, &value.into())?,
                        None => editor.remove(&place)?,
                    }
                    is_edited |= editor.get(&place) != before.as_ref();
                }
            }
            if is_edited {
                *blob = Blob { is_executable: blob.is_executable, ..Blob::new(&editor.bytes()) };
            }
        }
        // The service's own values may give the tag alone.
        let (path, mut own) = values::open(files, service_folder, "values")?;
        for (place, value) in of_values.into_iter().filter(|(place, _)| place.last() == Some(&"tag".into())) {
            if own.get(&place).is_some_and(|old| *old != value) {
                own.set(&place, &value.into())?;
                files.insert(path.clone(), Entry::file(own.bytes()));
            }
        }
        others.sort();
        others.dedup();
        let hint = format!(
            "{}; for a chart, --set changes any value",
            suggest(&self.name, others.iter().map(String::as_str), "images there")
        );
        has_matched
            .then_some(())
            .ok_or_else(|| Problem::new(format!("no file of the service names the image {}", self.name)).hint(hint))
    }

    /// A definition is not YAML until it is rendered, so this goes by its lines. `None` if none names the image.
    fn set_in_template(&self, template: &[u8]) -> Option<String> {
        let mut has_matched = false;
        let edit = |line: &str| {
            let value = line.trim_start_matches([' ', '-']).strip_prefix("image:")?.split_whitespace().next()?;
            let old = Some(value.trim_matches(['"', '\''])).filter(|old| Self::split(old).name == self.name)?;
            let (key, rest) = line.split_once(':')?;
            Some(format!("{key}:{}", rest.replacen(old, &self.whole, 1)))
        };
        let lines = str::from_utf8(template).ok()?.split_inclusive('\n');
        let edited = lines.map(|line| edit(line).inspect(|_| has_matched = true).unwrap_or(line.to_owned())).collect();
        has_matched.then_some(edited)
    }

    /// Knows an entry of a kustomization's `images`, a chart's `repository` with its `tag`, and a whole name under a
    /// key that ends in `image`. The names that it passes go to `others`, for a hint.
    fn search(&self, value: &Value, path: &mut Vec<Step>, changes: &mut Vec<Change>, others: &mut Vec<String>) {
        let mut is_this = |name: &str| {
            others.push(name.to_owned());
            let bare = |name: &str| name.trim_start_matches("docker.io/").trim_start_matches("library/").to_owned();
            bare(name) == bare(&self.name)
        };
        let at = |key: &str| path.iter().cloned().chain([key.into()]).collect::<Vec<_>>();
        let text = |key: &str| value[key].as_str().filter(|text| !text.is_empty());
        let is_under = |name: &str| {
            path.iter().rev().take(2).any(|step| matches!(step, Step::Key(key) if key.to_lowercase().ends_with(name)))
        };
        let named = text("repository").or(text("name")).filter(|_| is_under("image")).or(text("image"));
        if let Some(name) = text("newName").or(text("name")).filter(|_| path.len() == 2 && is_under("images")) {
            if is_this(name) || text("name").is_some_and(&mut is_this) {
                changes.extend([(at("newTag"), self.tag.clone()), (at("digest"), self.digest.clone())]);
            }
        } else if let Some(name) = named
            .filter(|name| Self::split(name).name == *name && (value.get("tag").is_some() || text("image").is_none()))
        {
            if is_this(name) || text("registry").is_some_and(|registry| is_this(&format!("{registry}/{name}"))) {
                // Most charts join the two with a colon, and have no place of their own for a digest.
                let joined = [self.tag.as_deref().unwrap_or("latest")]
                    .into_iter()
                    .chain(self.digest.as_deref())
                    .collect::<Vec<_>>()
                    .join("@");
                match value.get("digest") {
                    Some(_) => changes.extend(
                        [(at("digest"), Some(self.digest.clone().unwrap_or_default()))]
                            .into_iter()
                            .chain(self.tag.clone().map(|tag| (at("tag"), Some(tag)))),
                    ),
                    None => changes.push((at("tag"), Some(joined))),
                }
            }
        } else {
            for (key, found) in value.entries("").filter(|(key, _)| key.to_lowercase().ends_with("image")) {
                if found.as_str().is_some_and(|found| is_this(&Self::split(found).name)) {
                    changes.push((at(key), Some(self.whole.clone())));
                }
            }
        }
        let items = value.items("").iter().enumerate().map(|(index, item)| (Step::Index(index), item));
        for (step, inner) in items.chain(value.entries("").map(|(key, inner)| (key.as_str().into(), inner))) {
            path.push(step);
            self.search(inner, path, changes, others);
            path.pop();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tag_changes_in_each_way_that_an_image_is_written() {
        for (before, after) in [
            (
                "containers:\n- image: r.io:5000/app:1 # ours\n- image: r.io:5000/app-db:1\n",
                "containers:\n- image: r.io:5000/app:1.10 # ours\n- image: r.io:5000/app-db:1\n",
            ),
            (
                "image:\n  repository: r.io:5000/app\n  tag: \"\"\n",
                "image:\n  repository: r.io:5000/app\n  tag: \"1.10\"\n",
            ),
            (
                "image: {registry: 'r.io:5000', repository: app, tag: 1}\n",
                "image: {registry: 'r.io:5000', repository: app, tag: \"1.10\"}\n",
            ),
            ("image: r.io:5000/app\ntag: v1\n", "image: r.io:5000/app\ntag: \"1.10\"\n"),
            (
                "images:\n- name: app\n  newName: r.io:5000/app\n  digest: sha256:0\n",
                "images:\n- name: app\n  newName: r.io:5000/app\n  newTag: \"1.10\"\n",
            ),
        ] {
            let mut files = Files::from([("a.yaml".to_owned(), Entry::file(before))]);
            "r.io:5000/app:1.10".parse::<Image>().unwrap().apply(&mut files, "own").unwrap();
            let Entry::File(blob) = &files["a.yaml"] else { panic!() };
            assert_eq!(String::from_utf8_lossy(&blob.bytes), after);
            assert!("r.io:5000/ap:2".parse::<Image>().unwrap().apply(&mut files, "own").is_err());
        }
        assert!("r.io:5000/app".parse::<Image>().is_err());
    }
}
