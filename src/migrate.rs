//! `hydrofoil migrate-metadata`.

use anyhow::{Context, Result};
use clap::Args;

use crate::InstanceOptions;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    instance: InstanceOptions,
}

pub async fn run(options: Options) -> Result<()> {
    let config = options.instance.load()?;
    let url = config.metadata_url.context("there is no database to move the metadata to; add --metadata-url")?;
    let records = hydrofoil_session::migrate_metadata(&config.data_dir, &url).await?;
    println!("Moved {records} records. From now on, start every coordinator with this --metadata-url.");
    Ok(())
}
