//! Renders a service that has SOPS files.
//!
//! The service is rendered with the decrypted values, and again with placeholders ("stand-ins") for them. Whatever
//! differs between the two renders came from a secret, and is masked. An offline render that has no key for a file
//! uses the stand-ins in both, and warns.

mod encrypted_file;
mod program;
mod replacements;
mod taint;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use futures::future::join_all;

pub use encrypted_file::EncryptedFile;
use program::DecryptError;
pub use program::Keys;
use replacements::Plaintext;
pub use replacements::{Replacements, UNKNOWN_KIND};

use super::declared::Provenance;
use super::{Environment, Rendered, Renderer};
use towpath_config::{Inputs, SourceFile};
use towpath_core::digest::{Digest, Hasher};
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result, Severity};
use towpath_io::threads::{blocking, lock};

const MAX_CACHED_BYTES: usize = 16 << 20;

/// Decrypted files, by a hash of the file and the keys. It is in memory only, and saves a call to a key service in
/// every render.
#[derive(Default)]
pub(super) struct DecryptionCache(Mutex<HashMap<Digest, Arc<Plaintext>>>);

/// An encrypted file, with its plain text or the reason why no key decrypts it.
struct DecryptionAttempt {
    digest: Digest,
    sealed: Arc<EncryptedFile>,
    plain: Result<Arc<Plaintext>>,
}

impl Renderer {
    pub(super) async fn render_encrypted(
        &self,
        inputs: &Inputs,
        environment: &Environment,
    ) -> Result<Rendered, Vec<Problem>> {
        let files = self.open_all(inputs, environment).await?;
        let unread: Vec<Problem> = files.iter().filter_map(|file| file.plain.clone().err()).collect();
        if !unread.is_empty() && !environment.takes_stand_ins {
            return Err(unread);
        }
        let unread = unread.into_iter().map(|problem| Problem {
            severity: Severity::Warning,
            message: format!("{}, so its values are stand-ins here", problem.message),
            ..problem
        });
        let unread: Vec<Problem> = unread.collect();

        let mut real = Replacements::default();
        let mut shadow = Replacements::default();
        for DecryptionAttempt { digest, sealed, plain } in &files {
            let is_patch = inputs.patches.iter().any(|patch| patch.file.blob.digest == *digest);
            shadow.add_stand_ins(*digest, sealed, plain.as_deref().ok(), is_patch);
            match plain {
                Ok(plain) => real.add_plain(*digest, sealed, plain),
                Err(_) => real.add_stand_ins(*digest, sealed, None, is_patch),
            }
        }
        // A chart's schema may well refuse a stand-in.
        let with = |reading, skips_schema: bool| Environment {
            reading: Arc::new(reading),
            is_untrusted: environment.is_untrusted || skips_schema,
            ..environment.clone()
        };
        let has_secrets = files.iter().any(|file| file.plain.is_ok());
        let real = with(real, !unread.is_empty());
        let mut rendered = match self.render_with_replacements(inputs, &real).await {
            Ok(rendered) => rendered,
            Err(problems) if !has_secrets => {
                return Err(problems.into_iter().map(without_position(&files)).chain(unread).collect());
            }
            Err(problems) => {
                let harmless = self.render_with_replacements(inputs, &with(shadow, !unread.is_empty())).await.err();
                let problems = taint::safe_problems(problems, &harmless.unwrap_or_default());
                return Err(problems.into_iter().map(without_position(&files)).chain(unread).collect());
            }
        };
        if let Some(object) = rendered.all().find(|object| real.reading.has_ciphertext_in(&object.value)) {
            let problem = Problem::new(format!("{} would hold a value that is still encrypted", object.value.id()));
            let hint = "leave the settings that Towpath reads itself in the clear, by sops's --encrypted-regex";
            return Err(problem.in_file(&object.location().file).hint(hint).into());
        }
        for object in rendered.all_mut() {
            if let Provenance::Line(file, _) = &object.origin
                && files.iter().any(|opened| *opened.sealed.path == *file.path)
            {
                object.origin = Provenance::Path(file.path.to_string());
            }
        }
        if has_secrets {
            // Towpath's own kinds get their values in Secrets.
            if !inputs.source.is_infrastructure()
                || !inputs.patches.is_empty()
                || !inputs.overrides.iter().all(Vec::is_empty)
            {
                taint::mark(
                    &mut rendered,
                    self.render_with_replacements(inputs, &with(shadow, true)).await.ok().as_ref(),
                );
            }
            for text in &real.reading.texts() {
                rendered.redactor.learn(text);
            }
        }
        let warnings = std::mem::take(&mut rendered.warnings).into_iter().map(without_position(&files));
        rendered.warnings = warnings.map(|warning| rendered.redactor.problem(warning)).chain(unread.clone()).collect();
        if !unread.is_empty() {
            taint::prevent_apply(&mut rendered);
        }
        Ok(Rendered { unread, ..rendered })
    }

    /// The plain text of all of the service's encrypted files.
    pub async fn decrypt(&self, inputs: &Inputs) -> Result<Replacements> {
        let mut reading = Replacements::default();
        for DecryptionAttempt { digest, sealed, plain } in self.open_all(inputs, &Environment::default()).await? {
            reading.add_plain(digest, &sealed, &*plain?);
        }
        Ok(reading)
    }

    async fn open_all(&self, inputs: &Inputs, environment: &Environment) -> Result<Vec<DecryptionAttempt>> {
        let mut files: Vec<&SourceFile> = inputs.encrypted_files().collect();
        files.sort_by(|one, other| one.path.cmp(&other.path));
        files.dedup_by(|one, other| one.path == other.path && one.blob == other.blob);
        let each: Vec<_> = files.into_iter().map(|file| self.open(file.clone(), environment.is_untrusted)).collect();
        join_all(each).await.into_iter().filter_map(Result::transpose).collect()
    }

    async fn open(&self, file: SourceFile, is_untrusted: bool) -> Result<Option<DecryptionAttempt>> {
        let digest = file.blob.digest;
        let Some(sealed) = blocking(move || EncryptedFile::read(&file)).await??.map(Arc::new) else { return Ok(None) };
        let about = |problem: Problem| problem.about("cannot decrypt it").in_file(&sealed.path);
        let plain = if is_untrusted {
            Err(DecryptError::Locked(Problem::new("this comes from a fork").hint("a writer can allow its commit")))
        } else {
            self.plain(digest, &sealed).await
        };
        let plain = match plain {
            Ok(plain) => Ok(plain),
            Err(DecryptError::Locked(problem)) => Err(about(problem)),
            Err(DecryptError::Damaged(problem)) => return Err(about(problem)),
        };
        Ok(Some(DecryptionAttempt { digest, sealed, plain }))
    }

    async fn plain(&self, digest: Digest, sealed: &EncryptedFile) -> Result<Arc<Plaintext>, DecryptError> {
        let identities = self.keys.identities().await.map_err(DecryptError::Locked)?;
        let key = Hasher::default()
            .part(digest)
            .part(sealed.format.name())
            .part(identities.as_deref().unwrap_or(""))
            .finish();
        let _permit = self.programs.acquire().await;
        if let Some(plain) = lock(&self.decrypted_files.0).get(&key) {
            return Ok(plain.clone());
        }
        let bytes = program::decrypt(sealed, identities.as_deref()).await?;
        let format = sealed.format;
        let read = blocking(move || format.documents(&bytes).map(|documents| Plaintext { bytes, documents })).await;
        let plain = read.ok().and_then(Result::ok).filter(|plain| plain.documents.len() == sealed.documents.len());
        let plain = Arc::new(plain.ok_or_else(|| {
            DecryptError::Damaged(
                Problem::new("its plain text is not YAML that kubectl reads").hint("mend it with `sops edit`"),
            )
        })?);
        let mut remembered = lock(&self.decrypted_files.0);
        if remembered.values().map(|plain| plain.bytes.len()).sum::<usize>() > MAX_CACHED_BYTES {
            remembered.clear();
        }
        remembered.insert(key, plain.clone());
        Ok(plain)
    }
}

/// Returns a function that removes the position and quoted line from a problem in an encrypted file. The render read
/// the plain text, whose lines are not those of the file and may hold secrets.
fn without_position(files: &[DecryptionAttempt]) -> impl Fn(Problem) -> Problem {
    |mut problem| {
        let place = problem.location.as_deref_mut();
        if let Some(place) = place.filter(|place| files.iter().any(|file| file.sealed.path == place.file)) {
            place.line = None;
            place.column = None;
            place.source = None;
        }
        problem
    }
}
