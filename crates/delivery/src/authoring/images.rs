//! Implements `--image NAME:TAG`. It finds where a service's files name that image, and changes the tag there.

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
    reference: String,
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
        let is_complete = is_plain && !image.name.is_empty() && (image.tag.is_some() || image.digest.is_some());
        if !is_complete {
            return Err(
                Problem::new(format!("`{text}` is not an image with a tag")).hint("write NAME:TAG or NAME@DIGEST")
            );
        }
        Ok(image)
    }
}

/// The path of a value, and its new text. With no text, the value is removed.
type Change = (Vec<Step>, Option<String>);

impl Image {
    fn split(text: &str) -> Self {
        let (rest, digest) =
            text.split_once('@').map_or((text, None), |(rest, digest)| (rest, Some(digest.to_owned())));
        let (name, tag) = rest
            .rsplit_once(':')
            .filter(|(_, tag)| !tag.contains('/'))
            .map_or((rest, None), |(name, tag)| (name, Some(tag.to_owned())));
        Self { reference: text.to_owned(), name: name.to_owned(), tag, digest }
    }

    pub fn as_str(&self) -> &str {
        &self.reference
    }

    /// Returns a problem if a stage's render lacks the image, which happens when a layer overrides the service's files.
    pub(super) fn check(&self, renders: &[Render]) -> Option<Problem> {
        let ending = self
            .digest
            .as_ref()
            .map_or_else(|| format!(":{}", self.tag.as_deref().unwrap_or("")), |digest| format!("@{digest}"));
        let has_it = |rendered: &Rendered| {
            let mut is_found = false;
            for object in rendered.all() {
                each_string(&object.value, &mut |text| {
                    is_found |= text.ends_with(&ending) || text.contains(&self.reference)
                });
            }
            is_found
        };
        let mut runs_somewhere = false;
        let mut stages_without = Vec::new();
        for (placement, rendered) in renders {
            match rendered {
                Ok(rendered) if has_it(rendered) => runs_somewhere = true,
                Ok(_) => stages_without.push(&placement.id.stage),
                Err(_) => {}
            }
        }
        if stages_without.is_empty() {
            return None;
        }
        let severity = if runs_somewhere { Severity::Warning } else { Severity::Error };
        let problem = Problem::new(format!("{} would not run in {}", self.reference, list(&stages_without, 8)))
            .hint("a values.yaml, overlay or patch in base/ or stages/ names another tag; take that out");
        Some(Problem { severity, ..problem })
    }

    pub(super) fn apply(&self, files: &mut Files, service_folder: &str) -> Result<()> {
        let mut has_matched = false;
        let mut seen_names = Vec::new();
        let mut changed_chart_values = Vec::new();
        for (path, entry) in files.iter_mut().filter(|(path, _)| is_document(path) && !path.contains("/templates/")) {
            let Entry::File(blob) = entry else { continue };
            let Ok(mut editor) = Editor::new(path, &blob.bytes) else {
                // Whatever else does not parse is for validation to report, if anything reads it.
                let is_definition = path.rsplit('/').nth(1) == Some("service");
                if is_definition && let Some(edited) = self.set_in_template(&blob.bytes) {
                    *blob = Blob::new(edited.as_bytes());
                    has_matched = true;
                }
                continue;
            };
            let mut is_edited = false;
            for (index, document) in editor.documents().to_vec().iter().enumerate() {
                let mut changes = Vec::new();
                self.search(document, &mut Vec::new(), &mut changes, &mut seen_names);
                editor.choose_document(index);
                for (place, value) in changes {
                    has_matched = true;
                    if let Some(value) = &value
                        && path.contains("/values.y")
                    {
                        changed_chart_values.push((place.clone(), value.clone()));
                    }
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
        for (place, value) in changed_chart_values.into_iter().filter(|(place, _)| place.last() == Some(&"tag".into()))
        {
            if own.get(&place).is_some_and(|old| *old != value) {
                own.set(&place, &value.into())?;
                files.insert(path.clone(), Entry::file(own.bytes()));
            }
        }
        if has_matched {
            return Ok(());
        }
        seen_names.sort();
        seen_names.dedup();
        let hint = format!(
            "{}; for a chart, --set changes any value",
            suggest(&self.name, seen_names.iter().map(String::as_str), "images there")
        );
        Err(Problem::new(format!("no file of the service names the image {}", self.name)).hint(hint))
    }

    /// Sets the image in a service definition, line by line, since a definition is not YAML until it is rendered.
    /// Returns `None` if no line names the image.
    fn set_in_template(&self, template: &[u8]) -> Option<String> {
        let mut has_matched = false;
        let edit = |line: &str| {
            let value = line.trim_start_matches([' ', '-']).strip_prefix("image:")?.split_whitespace().next()?;
            let old = Some(value.trim_matches(['"', '\''])).filter(|old| Self::split(old).name == self.name)?;
            let (key, rest) = line.split_once(':')?;
            Some(format!("{key}:{}", rest.replacen(old, &self.reference, 1)))
        };
        let mut edited = String::new();
        for line in str::from_utf8(template).ok()?.split_inclusive('\n') {
            let new_line = edit(line);
            has_matched |= new_line.is_some();
            edited += new_line.as_deref().unwrap_or(line);
        }
        has_matched.then_some(edited)
    }

    /// Collects the changes that set this image in `value`. It recognises an entry of a kustomization's `images`, a
    /// chart's `repository` with its `tag`, and a whole name under a key that ends in `image`. Every image name that it
    /// sees goes to `seen_names`, for a hint.
    fn search(&self, value: &Value, path: &mut Vec<Step>, changes: &mut Vec<Change>, seen_names: &mut Vec<String>) {
        let mut is_this = |name: &str| {
            seen_names.push(name.to_owned());
            let bare = |name: &str| name.trim_start_matches("docker.io/").trim_start_matches("library/").to_owned();
            bare(name) == bare(&self.name)
        };
        let at = |key: &str| path.iter().cloned().chain([key.into()]).collect::<Vec<_>>();
        let text = |key: &str| value[key].as_str().filter(|text| !text.is_empty());
        let is_under = |name: &str| {
            path.iter().rev().take(2).any(|step| matches!(step, Step::Key(key) if key.to_lowercase().ends_with(name)))
        };
        let repository = if is_under("image") { text("repository").or(text("name")) } else { None };
        let named = repository.or(text("image"));
        let is_kustomize_entry = path.len() == 2 && is_under("images");
        if is_kustomize_entry && let Some(name) = text("newName").or(text("name")) {
            if is_this(name) || text("name").is_some_and(&mut is_this) {
                changes.extend([(at("newTag"), self.tag.clone()), (at("digest"), self.digest.clone())]);
            }
        } else if let Some(name) = named
            .filter(|name| Self::split(name).name == *name && (value.get("tag").is_some() || text("image").is_none()))
        {
            if is_this(name) || text("registry").is_some_and(|registry| is_this(&format!("{registry}/{name}"))) {
                if value.get("digest").is_some() {
                    changes.push((at("digest"), Some(self.digest.clone().unwrap_or_default())));
                    if let Some(tag) = &self.tag {
                        changes.push((at("tag"), Some(tag.clone())));
                    }
                } else {
                    // Most charts join the repository and the tag with a colon, and have no key for a digest.
                    let mut tag = self.tag.as_deref().unwrap_or("latest").to_owned();
                    if let Some(digest) = &self.digest {
                        tag += &format!("@{digest}");
                    }
                    changes.push((at("tag"), Some(tag)));
                }
            }
        } else {
            for (key, found) in value.entries("").filter(|(key, _)| key.to_lowercase().ends_with("image")) {
                if found.as_str().is_some_and(|found| is_this(&Self::split(found).name)) {
                    changes.push((at(key), Some(self.reference.clone())));
                }
            }
        }
        let items = value.items("").iter().enumerate().map(|(index, item)| (Step::Index(index), item));
        for (step, inner) in items.chain(value.entries("").map(|(key, inner)| (key.as_str().into(), inner))) {
            path.push(step);
            self.search(inner, path, changes, seen_names);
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
