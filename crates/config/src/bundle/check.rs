//! Checks that a bundle of script targets meets its specification.

use super::images::{full_image_name, is_qualified};
use super::scripts::{starts_like_a_script, why_it_cannot_run};
use super::{REQUIRED_TARGETS, SHARED_FOLDERS, TargetBundle, lines};
use crate::SourceFile;
use crate::view::{child, parent};
use towpath_core::problem::{Location, Problem};
use towpath_core::wording::suggest;

const SPECIFICATION: &str = "0.1";
const SET_FLAGS: [&str; 5] = ["--set", "--set-string", "--set-json", "--set-file", "--set-literal"];
/// No more problems than this are reported of one kind, or in one file.
const MAX_PROBLEMS: usize = 20;

impl TargetBundle {
    /// Checks the whole bundle. `chart` holds the files of the chart that the repository supplies, if there is one.
    pub fn problems(&self, chart: &[SourceFile]) -> Vec<Problem> {
        let mut problems = self.strays();
        problems.extend(self.check_version());
        for target in REQUIRED_TARGETS {
            let is_needed = target != "chart" || chart.is_empty();
            if is_needed && self.target(target).is_err() {
                let hint = format!("add an executable such as {target}/10_{target}.sh");
                problems.push(self.lacks(&format!("target `{target}`")).hint(hint));
            }
        }
        match self.image_list(chart) {
            Some(file) => problems.extend(unqualified_images(file)),
            None => problems.push(self.lacks("imagelist.txt").hint("add one that names each image, a line each")),
        }

        let scripts: Vec<&SourceFile> =
            self.targets().iter().flat_map(|folder| self.listed_scripts(folder)).map(|(_, file)| file).collect();
        problems.extend(scripts.iter().copied().filter_map(why_it_cannot_run));
        let included = self.below(&child(&self.root, "include")).map(|(_, file)| file);
        let included = included.filter(|file| !file.path.ends_with(".md"));
        problems.extend(scripts.into_iter().chain(included).flat_map(set_flags));
        problems
    }

    /// Warns of scripts in a folder that belongs to no target, such as a misspelt one.
    pub fn strays(&self) -> Vec<Problem> {
        let is_stray = |name: &str| {
            name.split_once('/').is_some_and(|(folder, script)| {
                !REQUIRED_TARGETS.contains(&folder)
                    && !SHARED_FOLDERS.contains(&folder)
                    && !script.contains('/')
                    && script.starts_with(|c: char| c.is_ascii_digit())
            })
        };
        let stray = |(name, file): (&str, &SourceFile)| {
            Problem::warning("no target runs this script").in_file(&file.path).hint(suggest(
                parent(name),
                REQUIRED_TARGETS,
                "targets",
            ))
        };
        self.below(&self.root)
            .filter(|(name, file)| is_stray(name) && starts_like_a_script(&file.blob.bytes))
            .take(MAX_PROBLEMS)
            .map(stray)
            .collect()
    }

    fn check_version(&self) -> Option<Problem> {
        let Some(file) = self.own("spec_ver") else {
            return Some(self.lacks("spec_ver").hint(format!("add that file, with {SPECIFICATION} in it")));
        };
        let (_, version) = lines(file).into_iter().next().unwrap_or_default();
        if version.trim_matches(['"', '\'']).trim_start_matches('v') == SPECIFICATION {
            return None;
        }
        let problem = Problem::new(format!("`{version:.20}` is not a version of the specification that Towpath knows"));
        Some(problem.at(place(file, 1)).hint(format!("write {SPECIFICATION}")))
    }

    fn lacks(&self, what: &str) -> Problem {
        Problem::new(format!("the bundle has no {what}")).in_file(&self.origin)
    }
}

fn unqualified_images(file: &SourceFile) -> impl Iterator<Item = Problem> {
    lines(file).into_iter().filter(|(_, image)| !is_qualified(image)).take(MAX_PROBLEMS).map(move |(line, image)| {
        Problem::new(format!("`{image:.200}` lacks its registry or its tag"))
            .at(place(file, line))
            .hint(format!("write it like {:.200}", full_image_name(&image)))
    })
}

fn set_flags(file: &SourceFile) -> impl Iterator<Item = Problem> {
    let has_one = |(_, line): &(u32, String)| {
        line.split(|c: char| c.is_whitespace() || "=\"'(".contains(c)).any(|word| SET_FLAGS.contains(&word))
    };
    lines(file).into_iter().filter(has_one).take(MAX_PROBLEMS).map(move |(line, _)| {
        Problem::warning("this gives Helm a value by `--set`, which no values file shows")
            .at(place(file, line))
            .hint("have `configure` write it into the values folder")
    })
}

fn place(file: &SourceFile, line: u32) -> Location {
    Location { line: Some(line), ..Location::file(&file.path) }
}
