//! Feeds the parsers seeded mutations of valid input. Each case must end without a panic, within caps on memory and time.

mod archives;
mod documents;
mod found;
mod memory;
mod mutate;
mod repository;
mod requests;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use mutate::Dice;

/// Generous, since an unoptimised build on a busy machine must pass.
const MAX_TIME: Duration = Duration::from_secs(20);
const MAX_MEMORY: usize = 256 << 20;

/// Names the file that holds the running case, in the process that runs it.
const CASE: &str = "TOWPATH_FUZZ_CASE";

struct Target {
    seeds: Vec<Vec<u8>>,
    /// Words that mean something to the parser.
    words: &'static [&'static str],
    check: Check,
}

type Check = Box<dyn FnMut(&[u8]) + Send>;

impl Target {
    fn new(
        seeds: &[impl AsRef<[u8]>],
        words: &'static [&'static str],
        check: impl FnMut(&[u8]) + Send + 'static,
    ) -> Self {
        Self { seeds: seeds.iter().map(|seed| seed.as_ref().to_vec()).collect(), words, check: Box::new(check) }
    }

    fn of_text(seeds: &[&str], words: &'static [&'static str], mut check: impl FnMut(&str) + Send + 'static) -> Self {
        Self::new(seeds, words, move |bytes| check(&String::from_utf8_lossy(bytes)))
    }

    /// The seeds as they are, and then mutations for as long as `goes_on` with their number.
    fn run(self, seed: u64, mut goes_on: impl FnMut(usize) -> bool) {
        let Self { seeds, words, mut check } = self;
        let ((cases, inbox), (outbox, peaks)) = (mpsc::channel::<Vec<u8>>(), mpsc::channel());
        // Its own thread has the stack that the runtime's threads have, and can be left behind if it hangs.
        let worker = std::thread::spawn(move || {
            inbox.iter().for_each(|input| _ = outbox.send(memory::peak_of(|| check(&input))))
        });
        let record = File::create(std::env::var_os(CASE).unwrap()).unwrap();
        let (mut dice, mut number, mut highest) = (Dice(seed), 0, 0);
        while number < seeds.len() || goes_on(number) {
            let input = seeds.get(number).cloned().unwrap_or_else(|| dice.mutation(&seeds, words));
            record.write_all_at(&input, 0).and_then(|()| record.set_len(input.len() as u64)).unwrap();
            cases.send(input).unwrap();
            let peak = peaks.recv_timeout(MAX_TIME).unwrap_or_else(|why| panic!("case {number} of seed {seed}: {why}"));
            assert!(peak <= MAX_MEMORY, "case {number} of seed {seed} takes {} MiB", peak >> 20);
            (number, highest) = (number + 1, highest.max(peak));
        }
        drop(cases);
        worker.join().unwrap();
        println!("{number} cases of seed {seed}, the largest in {} KiB", highest >> 10);
    }

    fn run_long(self) {
        let setting = |name: &str| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
        let end = Instant::now() + Duration::from_secs(setting("TOWPATH_FUZZ_SECONDS").unwrap_or(20));
        self.run(setting("TOWPATH_FUZZ_SEED").unwrap_or(2), |_| Instant::now() < end);
    }
}

/// Runs a test again in a process of its own, where all memory is that test's, and an abort still tells its input.
fn alone(module: &str, name: &str, run: impl FnOnce()) {
    if std::env::var_os(CASE).is_some() {
        return run();
    }
    let (case, test) =
        (tempfile::NamedTempFile::with_prefix("towpath-fuzz-").unwrap(), format!("fuzz::{module}::{name}"));
    let mut command = Command::new(std::env::current_exe().unwrap());
    let ended =
        command.args([&test, "--exact", "--include-ignored", "--nocapture"]).env(CASE, case.path()).output().unwrap();
    let said = String::from_utf8_lossy(&ended.stdout);
    match said.lines().find(|line| line.contains(" cases of seed ")).filter(|_| ended.status.success()) {
        Some(summary) => println!("{summary}"),
        None => {
            let (shown, path) =
                (std::fs::read(case.path()).unwrap().escape_ascii().to_string(), case.keep().unwrap().1);
            panic!(
                "{:.3000}\nThe input is in {}: {shown:.1000}",
                String::from_utf8_lossy(&ended.stderr),
                path.display()
            );
        }
    }
}

/// Each target with the number of its cases in the quick run.
macro_rules! targets {
    ($($module:ident::$name:ident: $cases:literal,)*) => {$(
        mod $name {
            #[test]
            fn quick() {
                super::alone(stringify!($name), "quick", || super::$module::$name().run(1, |number| number < $cases));
            }

            #[test]
            #[ignore = "long"]
            fn long() {
                super::alone(stringify!($name), "long", || super::$module::$name().run_long());
            }
        }
    )*};
}

targets! {
    documents::scalars: 3000,
    documents::yaml_files: 500,
    documents::yaml_edits: 300,
    documents::criteria: 3000,
    documents::sops_files: 300,
    repository::project_files: 100,
    repository::definitions: 150,
    repository::tag_names: 150,
    repository::signed_tags: 150,
    repository::allowed_signers: 500,
    requests::webhooks: 1000,
    requests::events: 1000,
    requests::flags: 2000,
    archives::zips: 500,
    archives::tars: 300,
}
