import java.io.StringReader;
import java.io.StringWriter;
import java.sql.BatchUpdateException;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.Statement;
import java.sql.Types;
import java.util.Arrays;
import org.postgresql.PGConnection;
import org.postgresql.largeobject.LargeObject;
import org.postgresql.largeobject.LargeObjectManager;

/** The JDBC driver at work. With the argument "read", it only reads its large object back. */
public class Jdbc {
    static final long OBJECT = 4242;

    public static void main(String[] arguments) throws Exception {
        String url = "jdbc:postgresql://127.0.0.1:" + System.getenv("PGPORT") + "/postgres";
        try (Connection connection = DriverManager.getConnection(url, "postgres", System.getenv("PGPASSWORD"))) {
            byte[] content = new byte[300_000];
            new java.util.Random(1).nextBytes(content);
            connection.setAutoCommit(false);
            if (arguments.length == 0) {
                work(connection);
                connection.createStatement().execute("SELECT lo_create(" + OBJECT + ")");
                try (LargeObject object = open(connection)) {
                    for (int at = 0; at < content.length; at += 1000) {
                        object.write(content, at, 1000);
                    }
                }
                connection.commit();
            }
            try (LargeObject object = open(connection)) {
                check(Arrays.equals(object.read(content.length + 1), content), "the large object reads back");
            }
        }
    }

    static LargeObject open(Connection connection) throws SQLException {
        return connection.unwrap(PGConnection.class).getLargeObjectAPI().open(OBJECT, LargeObjectManager.READWRITE);
    }

    static void work(Connection connection) throws Exception {
        Statement statement = connection.createStatement();
        statement.execute("CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE items (id int PRIMARY KEY, n serial, mood mood, tags int[])");
        PreparedStatement insert = connection.prepareStatement("INSERT INTO items (id, mood, tags) VALUES (?, ?, ?)", new String[] {"n"});
        insert.setObject(2, "ok", Types.OTHER);
        insert.setArray(3, connection.createArrayOf("int4", new Integer[] {1, null}));
        for (int id = 0; id < 3000; id++) {
            insert.setInt(1, id);
            insert.addBatch();
        }
        check(insert.executeBatch().length == 3000, "the batch runs");
        connection.commit();

        for (int id : new int[] {5000, 1, 5001}) {
            insert.setInt(1, id);
            insert.addBatch();
        }
        try {
            insert.executeBatch();
            check(false, "a duplicate fails its batch");
        } catch (BatchUpdateException error) {
            check(error.getSQLState().equals("23505"), "the batch names the duplicate");
            connection.rollback();
        }

        statement.setQueryTimeout(1);
        try {
            statement.execute("SELECT pg_sleep(600)");
            check(false, "a time-out cancels");
        } catch (SQLException error) {
            check(error.getSQLState().equals("57014"), "the statement is cancelled");
            connection.rollback();
        }
        statement.setQueryTimeout(0);

        var copy = connection.unwrap(PGConnection.class).getCopyAPI();
        check(copy.copyIn("COPY items (id) FROM STDIN", new StringReader("7000\n7001\n")) == 2, "COPY in");
        check(copy.copyOut("COPY items TO STDOUT", new StringWriter()) == 3002, "COPY out");
        statement.setFetchSize(100);
        int count = 0;
        for (ResultSet rows = statement.executeQuery("SELECT * FROM items"); rows.next(); ) {
            count++;
        }
        check(count == 3002, "a cursor gives every row");
    }

    static void check(boolean holds, String what) {
        if (!holds) {
            throw new AssertionError(what);
        }
    }
}
