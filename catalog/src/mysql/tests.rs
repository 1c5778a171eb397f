use std::ops::Bound::{Excluded, Included, Unbounded};

use hydrofoil_conf::{PropertyReader, Result, TableName};

use super::columns::Column;
use super::settings::Settings;
use super::{RemoteQuery, statement};
use crate::{Datum, Predicate};

fn settings(uri: &str) -> Result<Settings> {
    let properties = crate::tests::properties(&[("jdbc_uri", uri), ("user", "u")]);
    Settings::from_properties(&mut PropertyReader::new(&properties))
}

/// Of a query on one column called `c`.
fn condition(type_name: &str, character_set: &str, predicate: Predicate) -> String {
    let description =
        ("c".into(), type_name.into(), type_name.into(), Some(9), Some(2), Some(character_set.into()), true);
    let query = RemoteQuery { projection: Vec::new(), predicate, limit: None };
    let sql = statement::select(&TableName::new("", "d", "t"), &[Column::new(description)], &query).unwrap();
    let condition = sql.text.split_once(" WHERE ").map_or("", |(_, condition)| condition);
    sql.arguments.iter().fold(condition.to_owned(), |text, value| text.replacen('?', &value.as_sql(true), 1))
}

fn equal_to(value: Datum) -> Predicate {
    Predicate::In { column: 0, values: vec![value] }
}

#[test]
fn tls_is_as_strict_as_the_options_ask() {
    // Whether it may do without TLS, and whether it checks the certificate.
    let strictness = |options: &str| {
        let settings = settings(&format!("jdbc:mysql://db.example?{options}")).unwrap();
        (settings.allows_plain, settings.tls.map(|tls| !tls.accept_invalid_certs()))
    };
    assert_eq!(strictness(""), (true, Some(false)));
    assert_eq!(strictness("useSSL=false"), (true, None));
    assert_eq!(strictness("useSSL=true"), (false, Some(true)));
    assert_eq!(strictness("useSSL=true&verifyServerCertificate=false"), (false, Some(false)));
    assert_eq!(strictness("useSSL=false&sslMode=required"), (false, Some(false)));
    assert_eq!(strictness("serverSslCert=ca.pem"), (false, Some(true)));
}

#[test]
fn a_refused_uri_is_not_repeated() {
    let options =
        ["?password=hunter2", "?trustCertificateKeyStorePassword=hunter2"].map(|rest| format!("mysql://h{rest}"));
    for uri in
        ["mysql://u:hunter2@h", "postgresql://h?password=hunter2", "mysql://a,b/hunter2", &options[0], &options[1]]
    {
        let message = settings(&format!("jdbc:{uri}")).err().unwrap().message;
        assert!(message.contains("jdbc_uri") && !message.contains("hunter2"), "{message}");
    }
}

#[test]
fn text_is_compared_as_bytes_unless_the_column_can_hold_it() {
    let text = |text: &str| Datum::Text(text.into());
    assert_eq!(condition("varchar", "utf8mb4", equal_to(text("é"))), "`c` IN ('é')");
    let bytes = "CAST(CONVERT(`c` USING utf8mb4) AS BINARY)";
    assert_eq!(condition("varchar", "ascii", equal_to(text("é"))), format!("{bytes} IN (UNHEX('c3a9'))"));
    assert_eq!(condition("enum", "utf8mb4", equal_to(text("1"))), format!("{bytes} IN (UNHEX('31'))"));
    let below = Predicate::Range { column: 0, low: Unbounded, high: Excluded(text("a")) };
    assert_eq!(condition("varchar", "utf8mb4", below), format!("{bytes} < UNHEX('61')"));
}

#[test]
fn what_cannot_be_sent_exactly_is_loosened() {
    let range =
        |low, high| Predicate::Range { column: 0, low: Excluded(Datum::Int(low)), high: Included(Datum::Int(high)) };
    assert_eq!(
        condition("datetime", "", range(1_500_000, 2_500_000)),
        "(`c` >= '1970-01-01 00:00:01' AND `c` <= '1970-01-01 00:00:03')"
    );
    assert_eq!(condition("timestamp", "", range(-1, i64::MAX.into())), "");
    assert_eq!(condition("date", "", Predicate::Or(vec![equal_to(Datum::Int(1)), Predicate::IsNull(0)])), "");
    let many = Predicate::In { column: 0, values: (0..70_000).map(Datum::Int).collect() };
    assert_eq!(condition("int", "", Predicate::And(vec![many, equal_to(Datum::Int(1))])), "`c` IN (1)");
}
