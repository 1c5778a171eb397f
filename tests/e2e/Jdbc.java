import com.zaxxer.hikari.HikariDataSource;
import java.io.ByteArrayInputStream;
import java.io.StringReader;
import java.math.BigDecimal;
import java.sql.*;
import java.time.LocalDate;
import java.time.LocalDateTime;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.stream.LongStream;

/** Checks a driver against the tables of samples.py and test_jdbc.py. Arguments: a query that does not end, and URLs. */
public class Jdbc {
    static boolean isMariaDb;

    public static void main(String[] arguments) throws Exception {
        for (String url : Arrays.copyOfRange(arguments, 1, arguments.length)) {
            System.err.println(url);
            isMariaDb = url.startsWith("jdbc:mariadb");
            oneConnection(url, arguments[0]);
            aPoolServesManyThreads(url);
            System.out.println("passed");
        }
    }

    static void oneConnection(String url, String endlessQuery) throws Exception {
        try (Connection connection = DriverManager.getConnection(url)) {
            valuesKeepTheirTypes(connection);
            columnsAreDescribed(connection);
            aStatementRunsAgainWithOtherValues(connection);
            parametersOfEveryTypeMatch(connection);
            streamedParametersArriveWhole(connection);
            maxRowsLimitsAResult(connection);
            aLongResultArrivesWhole(connection);
            aTimeoutCancelsTheQueryAlone(connection, endlessQuery);
            errorsHaveTheirClass(connection);
            aPoolCanSetUpAndResetIt(connection);
            theCatalogCanBeBrowsed(connection);
        }
        try (Connection connection = DriverManager.getConnection(url + "&sessionVariables=sql_dialect='trino'")) {
            String text = "\\' OR 1 = 1 -- \n\"";
            PreparedStatement echo = connection.prepareStatement("SELECT ? AS echoed");
            echo.setString(1, text);
            expect(List.of(text), column(echo.executeQuery(), "echoed"));
        }
        try (Connection connection = DriverManager.getConnection(url.replace("/lake.db", "/shop"))) {
            aBatchIsWritten(connection);
            keysCanBeBrowsed(connection.getMetaData(), url.contains("useInformationSchema=false"));
        }
    }

    static void aPoolServesManyThreads(String url) {
        try (HikariDataSource pool = new HikariDataSource()) {
            pool.setJdbcUrl(url);
            pool.setMaximumPoolSize(3);
            LongStream.range(0, 24).parallel().forEach(bound -> {
                try (Connection connection = pool.getConnection()) {
                    connection.setReadOnly(bound % 2 == 0);
                    expect(new Object[] {bound}, row(connection.prepareStatement("SELECT count(*) FROM few WHERE n < ?"), bound));
                } catch (SQLException error) {
                    throw new AssertionError(error);
                }
            });
        }
    }

    static void aBatchIsWritten(Connection connection) throws SQLException {
        connection.createStatement().execute("TRUNCATE TABLE orders");
        PreparedStatement insert = connection.prepareStatement("INSERT INTO orders VALUES (?, ?)");
        List<String> notes = List.of("it's", "back\\slash\\", "'); DROP TABLE orders; --");
        for (String note : notes) {
            insert.setInt(1, notes.indexOf(note));
            insert.setString(2, note);
            insert.addBatch();
        }
        expect(3, insert.executeBatch().length);
        expect(notes, column(connection.createStatement().executeQuery("SELECT note FROM orders ORDER BY id"), "note"));
    }

    /** SHOW KEYS lists no primary key, as in StarRocks. */
    static void keysCanBeBrowsed(DatabaseMetaData catalog, boolean usesShow) throws SQLException {
        expect(List.of("0", "1"), column(catalog.getColumns("shop", null, "orders", "%"), "NULLABLE"));
        if (!usesShow) {
            expect(List.of("id"), column(catalog.getPrimaryKeys("shop", null, "orders"), "COLUMN_NAME"));
            expect(List.of("PRIMARY"), column(catalog.getIndexInfo("shop", null, "orders", true, true), "INDEX_NAME"));
            expect(List.of("id"), column(catalog.getBestRowIdentifier("shop", null, "orders", 0, true), "COLUMN_NAME"));
        }
    }

    static void valuesKeepTheirTypes(Connection connection) throws SQLException {
        PreparedStatement byId = connection.prepareStatement("SELECT * FROM kinds WHERE id = ?");
        Object[] first = {1, true, -128, -32768, Long.MAX_VALUE, 1.5f, 0.1, new BigDecimal("-12345678901234567890123456.7800"),
            Date.valueOf("1969-12-31"), LocalDateTime.parse("2024-02-29T01:02:03.456789"), "na\u00efve \ud83c\udf0a",
            new byte[] {0, -1}, "[1,null]"};
        if (isMariaDb) {
            first[3] = (short) -32768;
            first[9] = Timestamp.valueOf((LocalDateTime) first[9]);
        }
        expect(first, row(byId, 1));
        expect(Arrays.copyOf(new Object[] {2}, first.length), row(byId, 2));
    }

    static void columnsAreDescribed(Connection connection) throws SQLException {
        String query = "SELECT money, moment, flag, tiny, words, raw, 1 AS one FROM kinds WHERE id = ?";
        ResultSetMetaData columns = connection.prepareStatement(query).getMetaData();
        List<String> described = new ArrayList<>();
        for (int column = 1; column <= columns.getColumnCount(); column++) {
            described.add(columns.getColumnLabel(column) + " " + columns.getColumnTypeName(column));
        }
        expect(List.of("money DECIMAL", "moment DATETIME", isMariaDb ? "flag BOOLEAN" : "flag BIT", "tiny TINYINT",
            isMariaDb ? "words MEDIUMTEXT" : "words VARCHAR", "raw VARBINARY"), described.subList(0, 6));
        expect(List.of(30, 4), List.of(columns.getPrecision(1), columns.getScale(1)));
        expect("2024-02-29 01:02:03.456789".length(), columns.getPrecision(2));
        expect(ResultSetMetaData.columnNullable, columns.isNullable(1));
        expect(ResultSetMetaData.columnNoNulls, columns.isNullable(7));
    }

    static void aStatementRunsAgainWithOtherValues(Connection connection) throws SQLException {
        PreparedStatement statement = connection.prepareStatement("SELECT ?, count(*) FROM numbers WHERE n < ?");
        for (long bound : new long[] {5, 6, 300, 0}) {
            String text = "it's \\ ? " + bound;
            expect(new Object[] {text, bound}, row(statement, text, bound));
        }
        expect(new Object[] {null, 7L}, row(statement, null, 7));
        expect(new Object[] {"again", 8L}, row(statement, "again", new BigDecimal("7.5")));
        expect(new Object[] {9L}, row(connection.prepareStatement("SELECT n FROM numbers ORDER BY n LIMIT ?, ?"), 9, 1));
    }

    static void parametersOfEveryTypeMatch(Connection connection) throws SQLException {
        Object[][] cases = {
            {"flag", true}, {"tiny", (byte) -128}, {"small", (short) -32768}, {"big", Long.MAX_VALUE}, {"single", 1.5f},
            {"wide", 0.1}, {"money", new BigDecimal("-12345678901234567890123456.78")}, {"born", LocalDate.of(1969, 12, 31)},
            {"moment", LocalDateTime.parse("2024-02-29T01:02:03.456789")}, {"words", "na\u00efve \ud83c\udf0a"},
            {"raw", new byte[] {0, -1}}};
        for (Object[] pair : cases) {
            PreparedStatement statement = connection.prepareStatement("SELECT id FROM kinds WHERE " + pair[0] + " = ?");
            // This one writes bytes into the statement's text as they are.
            if (pair[1] instanceof byte[] && statement instanceof org.mariadb.jdbc.ClientPreparedStatement) {
                expect(1300, failure(() -> row(statement, pair[1])).getErrorCode());
            } else {
                expect(new Object[] {1}, row(statement, pair[1]));
            }
        }
    }

    static void streamedParametersArriveWhole(Connection connection) throws SQLException {
        String text = "0123456789".repeat(30_000);
        PreparedStatement echo = connection.prepareStatement("SELECT ?, ?");
        for (int run = 0; run < 2; run++) {
            echo.setCharacterStream(1, new StringReader(text + run));
            echo.setBinaryStream(2, new ByteArrayInputStream(new byte[] {39, 0, (byte) run}));
            ResultSet result = echo.executeQuery();
            result.next();
            expect(true, result.getString(1).equals(text + run));
            expect(new byte[] {39, 0, (byte) run}, result.getBytes(2));
        }
    }

    static void maxRowsLimitsAResult(Connection connection) throws SQLException {
        PreparedStatement statement = connection.prepareStatement("SELECT n FROM numbers WHERE n < 10");
        statement.setMaxRows(3);
        expect(3, column(statement.executeQuery(), "n").size());
        statement.setMaxRows(0);
        expect(10, column(statement.executeQuery(), "n").size());
    }

    static void aLongResultArrivesWhole(Connection connection) throws SQLException {
        PreparedStatement statement = connection.prepareStatement("SELECT n FROM numbers");
        statement.setFetchSize(1000);
        expect(49_999L * 50_000 / 2, column(statement.executeQuery(), "n").stream().mapToLong(Long::parseLong).sum());
    }

    static void aTimeoutCancelsTheQueryAlone(Connection connection, String endlessQuery) throws SQLException {
        PreparedStatement statement = connection.prepareStatement(endlessQuery);
        statement.setQueryTimeout(1);
        SQLException error = failure(statement::executeQuery);
        // For a server-side statement the driver passes on the server's "cancelled" as it is.
        expect(true, error instanceof SQLTimeoutException || error.getErrorCode() == 1317);
        expect(new Object[] {2L}, row(connection.prepareStatement("SELECT count(*) FROM kinds")));
    }

    static void errorsHaveTheirClass(Connection connection) {
        SQLException error = failure(() -> connection.prepareStatement("SELECT * FROM absent").executeQuery());
        expect(List.of(1146, "42S02", true), List.of(error.getErrorCode(), error.getSQLState(), error instanceof SQLSyntaxErrorException));
    }

    static void aPoolCanSetUpAndResetIt(Connection connection) throws SQLException {
        connection.setReadOnly(true);
        connection.setTransactionIsolation(Connection.TRANSACTION_READ_COMMITTED);
        connection.setAutoCommit(false);
        expect(List.of(true, Connection.TRANSACTION_READ_COMMITTED, true),
            List.of(connection.isReadOnly(), connection.getTransactionIsolation(), connection.isValid(5)));
        connection.commit();
        connection.rollback();
        connection.createStatement().execute("SET query_timeout = 77");
        // MariaDB's driver resets only its own servers.
        if (!isMariaDb) {
            connection.unwrap(com.mysql.cj.jdbc.JdbcConnection.class).resetServerState();
            expect(new Object[] {300L}, row(connection.prepareStatement("SELECT @@query_timeout")));
        }
    }

    static void theCatalogCanBeBrowsed(Connection connection) throws SQLException {
        DatabaseMetaData catalog = connection.getMetaData();
        expect(true, column(catalog.getCatalogs(), "TABLE_CAT").contains("db"));
        expect(List.of("few", "kinds", "numbers"), column(catalog.getTables("db", null, "%", null), "TABLE_NAME"));
        expect(List.of("n"), column(catalog.getColumns("db", null, "numbers", "%"), "COLUMN_NAME"));
        expect(List.of("4"), column(catalog.getColumns("db", null, "kinds", "money"), "DECIMAL_DIGITS"));
        expect(3, column(catalog.getTables("db", null, "%", new String[] {"TABLE", "VIEW"}), "TABLE_NAME").size());
        expect(List.of("" + Types.VARCHAR), column(catalog.getColumns("db", null, "kinds", "words"), "DATA_TYPE"));
        ResultSet[] empty = {
            catalog.getProcedures("db", null, "%"), catalog.getProcedureColumns("db", null, "%", "%"),
            catalog.getFunctions("db", null, "%"), catalog.getFunctionColumns("db", null, "%", "%"),
            catalog.getPrimaryKeys("db", null, "kinds"), catalog.getIndexInfo("db", null, "kinds", false, true),
            catalog.getImportedKeys("db", null, "kinds"), catalog.getExportedKeys("db", null, "kinds"),
            catalog.getCrossReference("db", null, "few", "db", null, "kinds"), catalog.getVersionColumns("db", null, "kinds"),
            catalog.getSchemas()};
        for (ResultSet listing : empty) {
            expect(false, listing.next());
        }
        expect(true, catalog.getSQLKeywords().contains("LIMIT"));
        expect(true, catalog.getUserName().contains("root"));
    }

    static Object[] row(PreparedStatement statement, Object... parameters) throws SQLException {
        for (int index = 0; index < parameters.length; index++) {
            statement.setObject(index + 1, parameters[index]);
        }
        ResultSet result = statement.executeQuery();
        if (!result.next()) {
            throw new AssertionError("no row from " + statement);
        }
        Object[] values = new Object[result.getMetaData().getColumnCount()];
        for (int index = 0; index < values.length; index++) {
            values[index] = result.getObject(index + 1);
        }
        expect(false, result.next());
        return values;
    }

    static List<String> column(ResultSet result, String name) throws SQLException {
        List<String> values = new ArrayList<>();
        while (result.next()) {
            values.add(result.getString(name));
        }
        return values;
    }

    interface Call {
        void run() throws SQLException;
    }

    static SQLException failure(Call call) {
        try {
            call.run();
        } catch (SQLException error) {
            return error;
        }
        throw new AssertionError("expected an error");
    }

    static void expect(Object expected, Object actual) {
        Object[] left = {expected}, right = {actual};
        if (!Arrays.deepEquals(left, right)) {
            throw new AssertionError("expected " + Arrays.deepToString(left) + ", got " + Arrays.deepToString(right));
        }
    }
}
