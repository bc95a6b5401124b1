//! What one command, or one call from Python, chooses over the settings.

use std::time::Duration;

use crate::{Result, Settings};

/// Each of these is the setting of the same name.
#[derive(Debug, Clone, Default)]
pub struct Choices {
    /// Whether hosts were named, which takes the place of any scheduler.
    pub has_hosts: bool,
    /// The scheduler.
    pub scheduler: Option<String>,
    /// The starter.
    pub starter: Option<String>,
    /// Flags for the starter, after those of the settings.
    pub starter_args: Vec<String>,
    /// How long to wait in the queue.
    pub queue_timeout: Option<Duration>,
}

impl Choices {
    /// The settings, with these over them.
    pub fn settings(self) -> Result<Settings> {
        let mut settings = Settings::load()?;
        let scheduler = self.scheduler.map(|name| name.to_lowercase());
        // A site's starter is for its scheduler, which these step outside.
        if self.has_hosts || scheduler.as_deref() == Some("local") {
            (settings.starter, settings.starter_args) = (None, Vec::new());
        }
        settings.scheduler = scheduler.or(settings.scheduler);
        settings.starter = self.starter.or(settings.starter);
        settings.starter_args.extend(self.starter_args);
        settings.queue_timeout = self.queue_timeout.or(settings.queue_timeout);
        Ok(settings)
    }
}
