//! A definition is a template first and YAML second. Each place in the YAML keeps its line in the template.

use minijinja::value::ValueKind;
use minijinja::{OutputSpan, OutputSpanKind, UndefinedBehavior};

use super::check::Checker;
use super::stand_ins::{computes_with_secret, decoy, first_difference, refuse_filtered_secrets};
use super::templates::{DEFINITIONS, Templates, within_limit};
use super::{Definition, forms};
use crate::SourceFile;
use towpath_core::problem::{Problem, Result, Severity};
use towpath_core::yaml::{Content, Duplicates, File, Node};
use towpath_start::templates::{environment, refusal};
use towpath_start::workflow::{insert, placeholder};

const MAX_DEFINITIONS: usize = 100;

pub fn all(templates: &Templates, warnings: &mut Vec<Problem>) -> Result<Vec<Definition>, Vec<Problem>> {
    let (mut definitions, mut problems) = (Vec::new(), Vec::new());
    for source in &templates.own.definitions {
        match of_file(source, templates, warnings) {
            Ok(found) => definitions.extend(found),
            Err(found) => problems.extend(found.into_iter().map(|problem| problem.in_file(&source.path))),
        }
        if definitions.len().max(templates.own.definitions.len()) > MAX_DEFINITIONS {
            let problem = Problem::new(format!("the service has more than the limit of {MAX_DEFINITIONS} definitions"));
            return Err(problem.in_file(&templates.own.origin).hint("split it").into());
        } else if problems.len() >= 20 {
            break;
        }
    }
    if problems.is_empty() { Ok(definitions) } else { Err(problems) }
}

fn of_file(
    source: &SourceFile,
    templates: &Templates,
    warnings: &mut Vec<Problem>,
) -> Result<Vec<Definition>, Vec<Problem>> {
    let (file, name) = (source.text()?, format!("{DEFINITIONS}{}", source.path));
    let reading = templates.reading(vec![name.clone()])?;
    refuse_filtered_secrets(&file, &reading.secrets)?;
    let render = |stand_in: fn(&str) -> String| {
        let mut values = reading.values.clone();
        for (key, secret) in &reading.secrets {
            insert(&mut values, &secret.path, stand_in(key).into());
        }
        let mut jinja = environment(reading.library.clone(), &values, reading.addresses.clone().unwrap_or_default())?;
        jinja.set_undefined_behavior(UndefinedBehavior::Strict);
        // As JSON, which YAML reads back as the same value.
        jinja.set_formatter(|output, state, value| match value.kind() {
            ValueKind::Map | ValueKind::Seq => {
                let json = serde_json::to_string(value).map_err(|error| refusal(error.to_string()))?;
                Ok(output.write_str(&json)?)
            }
            _ => minijinja::escape_formatter(output, state, value),
        });
        jinja.get_template(&name)?.render_with_spans(())
    };
    let (output, spans) = render(placeholder).map_err(|error| templates.problem(&error, &name, true))?;
    within_limit(&output)?;

    let lines = source_lines(&output, &spans, &name);
    let line_of = |line: u32| lines.get(line.saturating_sub(1) as usize).or(lines.last()).copied().unwrap_or(1);
    if !reading.secrets.is_empty() {
        let (decoyed, _) = render(decoy).map_err(|error| Problem {
            location: templates.problem(&error, &name, false).location,
            ..computes_with_secret()
        })?;
        if let Some(line) = first_difference(&output, decoyed, &reading.secrets) {
            return Err(computes_with_secret().at(file.line(line_of(line))).into());
        }
    }
    let located = |problem: Problem| {
        let (line, column) = problem.location.as_ref().map(|place| (place.line, place.column)).unwrap_or_default();
        problem.at(file.place(line_of(line.unwrap_or(1)), column.unwrap_or(1)))
    };
    let output = File::new(&source.path, output.as_bytes())?;
    // Real definitions repeat a key, and the tool that they were written for let the last one win.
    let documents = output.documents(Duplicates::Refuse).or_else(|problem| {
        warnings
            .push(Problem { severity: Severity::Warning, ..located(problem) }.hint("only the last counts; merge them"));
        output.documents(Duplicates::LastWins).map_err(located)
    })?;
    let read = |mut root: Node| {
        renumber(&mut root, &line_of);
        Checker::new(&file, templates, &reading.secrets).read(&forms::unified(root))
    };
    documents.into_iter().map(read).collect()
}

/// For each line of the output, the template's line that wrote its first word.
fn source_lines(output: &str, spans: &[OutputSpan], name: &str) -> Vec<u32> {
    let mut lines: Vec<Option<u32>> = vec![None];
    let mut line = 1;
    for span in spans {
        let is_own = span.name() == name;
        line = if is_own { span.line() as u32 } else { line };
        for piece in output.get(span.output_range()).unwrap_or("").split_inclusive('\n') {
            if let Some(last) = lines.last_mut().filter(|_| !piece.trim().is_empty()) {
                last.get_or_insert(line);
            }
            if piece.ends_with('\n') {
                lines.last_mut().into_iter().for_each(|last| _ = last.get_or_insert(line));
                lines.push(None);
                line += u32::from(is_own && span.kind() != OutputSpanKind::Expression);
            }
        }
    }
    lines.into_iter().flatten().collect()
}

fn renumber(node: &mut Node, line_of: &impl Fn(u32) -> u32) {
    node.line = line_of(node.line);
    match &mut node.content {
        Content::List(items) => items.iter_mut().for_each(|item| renumber(item, line_of)),
        Content::Map(entries) => {
            entries.iter_mut().flat_map(|(key, value)| [key, value]).for_each(|node| renumber(node, line_of))
        }
        _ => {}
    }
}
