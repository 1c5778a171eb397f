import java.math.BigDecimal;
import java.sql.*;
import java.util.*;

/** Uses Trino's or Presto's driver, whichever the URL names, and prints what it gets. */
public class TrinoJdbc {
    public static void main(String[] arguments) throws Exception {
        try (Connection connection = DriverManager.getConnection(arguments[0], "anyone", null);
                Statement statement = connection.createStatement()) {
            print("values", statement.executeQuery("SELECT id, flag, ratio, price, NULLIF(day, DATE '0001-01-01'), tags, sizes FROM items WHERE id < 3 ORDER BY id"));
            try (ResultSet rows = statement.executeQuery("SELECT seen, bytes, origin FROM items WHERE id = 2")) {
                rows.next();
                say("time", rows.getTimestamp(1), rows.getBytes(2).length, rows.getMetaData().getColumnType(3));
            }
            long count = 0, sum = 0;
            try (ResultSet rows = statement.executeQuery("SELECT n, label FROM big.numbers")) {
                for (; rows.next(); count++) {
                    sum += rows.getLong(1);
                }
            }
            say("pages", count, sum);

            String text = "SELECT id, price FROM items WHERE id >= ? AND name <> ? AND day < ? AND price > ? AND flag = ?";
            try (PreparedStatement prepared = connection.prepareStatement(text)) {
                ResultSetMetaData columns = prepared.getMetaData();
                say("described", columns.getColumnLabel(2), columns.getPrecision(2), columns.getScale(2));
                prepared.setLong(1, 1);
                prepared.setString(2, "it's \\");
                prepared.setDate(3, java.sql.Date.valueOf("2030-01-01"));
                prepared.setBigDecimal(4, new BigDecimal("-1.5"));
                prepared.setBoolean(5, true);
                print("prepared", prepared.executeQuery());
            }

            DatabaseMetaData metadata = connection.getMetaData();
            print("catalogs", metadata.getCatalogs(), "TABLE_CAT");
            print("schemas", metadata.getSchemas("memory", "s%"), "TABLE_SCHEM");
            print("tables", metadata.getTables("memory", "shop", "%", new String[] {"TABLE"}), "TABLE_NAME", "TABLE_TYPE");
            print("columns", metadata.getColumns(null, "shop", "items", "pri%"), "COLUMN_NAME", "DATA_TYPE", "COLUMN_SIZE");
            print("escaped", metadata.getTables("system", "jdbc", "table\\_types", null), "TABLE_NAME");
            print("kinds", metadata.getTableTypes());
            say("types", metadata.getTypeInfo().next());
            say("none", metadata.getProcedures(null, null, null).next(), metadata.getUDTs(null, null, null, null).next(),
                    metadata.getSuperTables(null, null, null).next(), metadata.getPseudoColumns(null, null, null, null).next());
            if (arguments[0].startsWith("jdbc:trino")) {
                say("keys", metadata.getPrimaryKeys("memory", "shop", "items").next(),
                        metadata.getImportedKeys("memory", "shop", "items").next());
                say("server", metadata.getDatabaseMajorVersion(), metadata.getUserName());
            }

            statement.execute("USE memory.big");
            statement.execute("SET SESSION query_timeout = 77");
            say("schema", connection.getSchema());
            print("session", statement.executeQuery("SHOW SESSION LIKE 'query_timeout'"), "Value");
            connection.setAutoCommit(false);
            print("transaction", statement.executeQuery("SELECT count(*) FROM numbers"));
            connection.commit();
            connection.setAutoCommit(true);
            try {
                statement.executeQuery("SELECT * FROM nope");
            } catch (SQLException error) {
                say("error", error.getErrorCode());
            }
            try (ResultSet endless = statement.executeQuery("SELECT a.n FROM numbers a CROSS JOIN numbers b")) {
                say("closed early", endless.next());
            }
        }
    }

    static void print(String what, ResultSet rows, String... columns) throws SQLException {
        List<Object> all = new ArrayList<>();
        while (rows.next()) {
            for (int index = 0; index < (columns.length > 0 ? columns.length : rows.getMetaData().getColumnCount()); index++) {
                Object value = columns.length > 0 ? rows.getObject(columns[index]) : rows.getObject(index + 1);
                all.add(value instanceof Array array ? Arrays.toString((Object[]) array.getArray()) : value);
            }
        }
        say(what, all.toArray());
    }

    static void say(String what, Object... values) {
        System.out.println(what + ": " + Arrays.toString(values));
    }
}
