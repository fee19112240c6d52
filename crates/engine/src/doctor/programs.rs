//! Checks the programs that Towpath runs on this machine.

use std::time::Duration;

use super::Check;
use towpath_config::{Project, Source};
use towpath_core::problem::{Problem, Result, Severity};
use towpath_io::process::Program;
use towpath_render::Renderer;
use towpath_terraform::Settings;

const DEADLINE: Duration = Duration::from_secs(30);

/// Helm and Kustomize are always checked, and the rarer programs only if the project needs them.
pub async fn check(renderer: &Renderer, project: Option<&Project>, terraform: &Settings) -> Vec<Check> {
    let placements = project.into_iter().flat_map(|project| project.placements.values());
    let inputs: Vec<_> = placements.filter_map(|placement| placement.inputs.as_ref().ok()).collect();
    let needs_helm = inputs.iter().any(|inputs| matches!(inputs.source, Source::Helm(_)));
    let needs_kustomize =
        inputs.iter().any(|inputs| matches!(inputs.source, Source::Kustomize(_)) || !inputs.patches.is_empty());
    let needs_sops = inputs.iter().any(|inputs| inputs.encrypted_files().next().is_some());
    let has_modules = inputs.iter().any(|inputs| matches!(inputs.source, Source::Terraform(_) | Source::Pools(_)));

    let mut checks = vec![
        Check::new("helm", at_least(renderer.helm_version().await, (3, 17), needs_helm)),
        Check::new("kustomize", at_least(renderer.kustomize_version().await, (5, 0), needs_kustomize)),
    ];
    // Unless they are told not to, both of these ask the internet for a newer version.
    if needs_sops {
        let program = Program::new("sops", DEADLINE).args(["--disable-version-check", "--version"]);
        checks.push(Check::new("sops", first_line(program).await));
    }
    if has_modules && !terraform.in_pod {
        let program = Program::new(&terraform.program, DEADLINE).args(["version"]).env("CHECKPOINT_DISABLE", "1");
        checks.push(Check::new(&terraform.program, first_line(program).await));
    }
    checks
}

async fn first_line(program: Program) -> Result<String> {
    Ok(String::from_utf8_lossy(&program.run().await?).lines().next().unwrap_or("").trim().to_owned())
}

fn at_least(version: Result<&String>, (major, minor): (u64, u64), is_needed: bool) -> Result<String> {
    let checked = version.and_then(|version| {
        let mut numbers = version.split(|c: char| !c.is_ascii_digit()).filter_map(|number| number.parse::<u64>().ok());
        match numbers.next().zip(numbers.next()) {
            Some(found) if found < (major, minor) => {
                Err(Problem::new(format!("{version} is too old")).hint(format!("install {major}.{minor} or later")))
            }
            _ => Ok(version.clone()),
        }
    });
    match checked {
        Err(problem) if !is_needed => {
            Err(Problem { severity: Severity::Warning, ..problem }.about("no service needs it yet"))
        }
        checked => checked,
    }
}
